"""The excess, with oracles in place of a detector so that the right answers are known."""

import numpy as np
import pytest
from scipy import stats

from detector.detections import Detections
from sensitivity.excess.measurement import Excess, own_false_rates
from sensitivity.excess.trials import Experiment, Trials
from sensitivity.maps.map import Exposure, SensitivityMap
from sensitivity.samples.sample import LensSample, noise_seeds
from simlens import MassFunction
from simlens.dark_matter.subhaloes import draw_population
from tests.sensitivity.oracles import Oracle, measured_map, run_experiments, true_map


def measure_excess(sample, maps, oracle, **keys):
    return Excess.of(run_experiments(sample, maps, oracle, **keys), Exposure.of(maps), "oracle")


def test_a_blind_lens_has_no_sensitivity_and_no_excess(sample):
    class BlindSample(LensSample):
        def judge(self, detector, scene, seeds, fresh_noise=False):
            return Detections(*np.zeros((5, len(scene)), bool))

    blind = BlindSample(**vars(sample))
    maps = [measured_map(blind, lens, Oracle(), 100) for lens in range(2)]
    assert not np.isfinite(maps[0].log_mass).any()
    assert measure_excess(blind, maps, Oracle(), trials=100).summary()["cdm"]["excess"] is None


def test_a_sharp_detector_has_no_excess(sample):
    excess = measure_excess(
        sample,
        [true_map(sample, lens) for lens in range(2)],
        Oracle(),
        trials=3000,
        half_mode_masses=[10],
        cutoffs=[10],
    )
    for row in excess.rows[:-1]:
        assert row.excess == pytest.approx(1, abs=2 * row.excess_error)
        assert row.excess_error < 0.15
    assert excess.rows[-1].detected == 0


def test_stratified_trials_match_plain_ones_even_with_wrong_maps(sample):
    """Noise scatter and false positives make an excess, which the controls account for."""
    oracle, random, function = (
        Oracle(width=0.12, false_rate=0.004),
        np.random.default_rng(0),
        MassFunction(0.05, None, 8),
    )
    maps = [true_map(sample, lens, offset=0.2) for lens in range(2)]
    lenses = [0, 1] * 4000
    rows = [draw_population(random, sample.host(lens), sample.haloes, function) for lens in lenses]
    found = np.concatenate(
        [
            sample.judge(
                oracle, sample.populated(lenses[i : i + 500], rows[i : i + 500]), noise_seeds(random, 500)
            ).detected
            for i in range(0, 8000, 500)
        ]
    )
    excess = measure_excess(sample, maps, oracle, trials=6000, f_sub=0.05, half_mode_masses=[], cutoffs=[8])
    (row,), (single,) = excess.of_kind("cutoff"), excess.of_kind("single_halo_control")
    assert row.detected == pytest.approx(
        2 * found.mean(), abs=2.5 * np.hypot(row.detected_error, 2 * found.std() / np.sqrt(8000))
    )
    assert row.excess > 1 + 3 * row.excess_error
    assert row.collective_excess == pytest.approx(1, abs=2.5 * row.collective_excess_error)
    assert excess.cold.collective_excess == pytest.approx(excess.cold.excess / single.excess)
    assert row.scatter_part > 0.3 and abs(row.collective_part) < 2.5 * row.collective_excess_error * (
        1 + row.scatter_part
    )
    assert row.false_positive_part == pytest.approx(2 * 0.004 / row.expected, abs=0.03)
    mu = Exposure.of(maps).expected([function])
    assert -np.expm1(-row.rate_factor * mu).sum() == pytest.approx(row.detected - row.false_positives)


def test_a_lens_that_fires_by_itself_gets_a_rate_of_its_own():
    lens = np.arange(3000) % 3
    detected = (lens == 1) & (np.arange(3000) < 60)
    rates = own_false_rates(Trials(None, lens, lens, lens, lens, detected, lens, lens >= 0), 3, 1e-4)
    grid = np.geomspace(1e-200, 1, 20_001)
    for rate, found in zip(rates, (0, 20, 0), strict=True):
        per_log = grid * stats.gamma(0.05, scale=1e-4 / 0.05).pdf(grid) * stats.poisson(1000 * grid).pmf(found)
        assert rate == pytest.approx(np.average(grid, weights=per_log), rel=1e-6)


def test_a_row_follows_from_its_counts():
    """Four like lenses, with maps good to 10%. Of 10,000 trials, 2% fire on nothing and 20% on one of 5 haloes."""

    def trials(kind, weight, share):
        zeros = np.zeros(10_000)
        found = np.arange(10_000) < share * 10_000
        return Trials(
            Experiment(kind, MassFunction(), 10_000), zeros, zeros, zeros + weight, zeros, found, zeros + 9, zeros == 0
        )

    def error(weight, share):
        return weight * np.sqrt(share * (1 - share) / 10_000)

    one = SensitivityMap("a", np.full((10, 10), 9.0), 0.05, 1.0, 1e14, {"MUERROR": 0.1})
    results = [trials("mass_function", 4, 0.3), trials("single_halo_control", 5, 0.2), trials("no_subhaloes", 4, 0.02)]
    row, single = Excess.of(results, Exposure.of([one] * 4), "").rows
    mu, alone = one.expected(MassFunction()), 5 * (0.2 - 0.02)
    expected = 4 * (1 - np.exp(-mu))
    assert (single.expected, single.detected) == pytest.approx((4 * mu, alone))
    assert single.detected_error == pytest.approx(np.hypot(error(5, 0.2), error(5, 0.02)), rel=3e-3)
    assert (row.expected, row.detected, row.false_positives) == pytest.approx((expected, 1.2, 0.08))
    assert row.excess == pytest.approx(1.2 / expected)
    assert row.excess_error == pytest.approx(np.hypot(error(4, 0.3), row.excess * 2 * 0.1 * mu) / expected, rel=1e-3)
    assert row.collective_excess == pytest.approx(row.excess / single.excess)
    assert row.rate_factor == pytest.approx(-np.log(1 - (1.2 - 0.08) / 4) / mu)
    assert row.scatter_part == pytest.approx(4 * (1 - np.exp(-alone / 4)) / expected - 1)
    assert row.collective_part == pytest.approx((1.2 - 0.08 - 4 * (1 - np.exp(-alone / 4))) / expected)

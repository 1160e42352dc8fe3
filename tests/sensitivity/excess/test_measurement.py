"""The excess, with oracles in place of a detector so that the right answers are known."""

import numpy as np
import pytest

from detector.detections import Detections
from sensitivity.excess.measurement import Excess, own_false_rates
from sensitivity.excess.trials import Trials
from sensitivity.maps.map import Exposure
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
    quiet, noisy, _ = own_false_rates(Trials(None, lens, lens, lens, lens, detected, lens), 3, 1e-4)
    assert quiet < 1e-4 and noisy == pytest.approx(0.02, rel=0.4)

"""Maps, trials and the excess, with oracles in place of a detector so that the right answers are known."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pytest
from astropy.io import fits
from scipy.special import expit

from detector.detections import Detections
from sensitivity.commands import ExcessSettings
from sensitivity.excess import Excess, ExcessRow
from sensitivity.mapping import as_map, map_grid, measure_map
from sensitivity.maps import Exposure, SensitivityMap, read_maps, save_maps
from sensitivity.pseudo_mass import PseudoMassFunction, population_counts
from sensitivity.sample import LensSample, SampleSettings
from sensitivity.trials import Design, Experiment
from simlens import InputError, MassFunction
from simlens.commands import mock
from simlens.subhaloes import draw_population


def true_threshold(radius):
    """log mass, at `radius` Einstein radii from the lens."""
    return 9.43 + 2.5 * np.abs(radius - 1)


@dataclass
class Oracle:
    """Finds each halo with a logistic chance `width` dex wide, and fires by itself at `false_rate`."""

    width: float = 1e-6
    false_rate: float = 0.0
    fingerprint: str = "oracle"
    false_positive_rate: float = 0.0
    calls: int = 0


class OracleSample(LensSample):
    def examine(self, detector, scene, random):
        detector.calls += len(scene)
        haloes, lens = scene.subhaloes, scene.lens[:, None]
        radius = ((haloes.x - lens.x).hypot(haloes.y - lens.y) / lens.einstein_radius).numpy()
        margin = np.log10(haloes.mass.numpy() + 1) - true_threshold(radius)
        found = (random.random(margin.shape) < expit(margin / detector.width)).any(1) | (
            random.random(len(scene)) < detector.false_rate
        )
        return Detections(found * 1.0, found, np.full(len(scene), "ok"), found * 0.0, found * 0.0)


@pytest.fixture(scope="module")
def sample():
    return OracleSample.drawn(SampleSettings(lenses=2, instrument="euclid_vis", device="cpu"))


def true_map(sample, lens, offset=0.0):
    host = sample.hosts[lens]
    x, y, inside = map_grid(host, 0.1)
    log_mass = true_threshold(np.hypot(x - host.x, y - host.y) / host.einstein_radius) + offset
    log_mass = np.where(inside, np.where(log_mass > 11, np.inf, log_mass), np.nan)
    return as_map(sample, lens, Oracle(), 0, {"log_mass": log_mass, "error": 0.0})


def measure_excess(sample, maps, oracle, **keys):
    designs = [Design(experiment, sample, maps, i) for i, experiment in enumerate(ExcessSettings(**keys).experiments())]
    designs = [
        replace(d, experiment=replace(d.experiment, trials=5)) if d.experiment.kind == "smooth_control" else d
        for d in designs
    ]
    return Excess.of(
        [(design, design.run(oracle, range(len(design.strata)))) for design in designs],
        Exposure.of(maps),
        "oracle",
    )


def test_expected_counts_follow_eq_2():
    one = SensitivityMap("a", np.array([[9.0, 10.0], [np.inf, np.nan]]), 0.05, 1.0, 1e12)
    per_pixel = 0.01 * 0.05**2 / (4 * np.pi) * 1e12 / ((1e11**0.1 - 1e6**0.1) / 0.1)
    expected = per_pixel * (1e9**-0.9 + 1e10**-0.9 - 2 * 1e11**-0.9) / 0.9
    assert one.expected(MassFunction()) == pytest.approx(expected, rel=1e-6)
    assert Exposure.of([one]).expected([MassFunction()]).item() == pytest.approx(expected, rel=1e-6)
    assert one.reach(9.5) == pytest.approx(1 / 3)


class PredictingOracle(Oracle):
    """Its prediction has the right shape but is a factor of two too hopeful."""

    host = None

    def predict(self, smooth, x, y, mass, scale):
        radius = np.hypot(x - self.host.x, y - self.host.y) / self.host.einstein_radius
        return 14 * (np.pi * self.host.critical_density * mass[:, None] / 10 ** true_threshold(radius)) ** 0.6


@pytest.mark.parametrize(("kind", "tolerance"), [(PredictingOracle, 0.1), (Oracle, 0.25)])
def test_verdicts_set_the_map(sample, kind, tolerance):
    oracle = kind(width=0.08)
    oracle.host = sample.hosts[0]
    measured, truth = as_map(sample, 0, oracle, 400, measure_map(sample, 0, oracle, 400)), true_map(sample, 0)
    ratio = measured.expected(MassFunction()) / truth.expected(MassFunction())
    assert oracle.calls == 400
    assert ratio == pytest.approx(1, abs=tolerance)
    assert 0.01 < measured.header["MUERROR"] < tolerance
    assert np.array_equal(np.isnan(measured.log_mass), np.isnan(truth.log_mass))
    assert len(np.unique(measured.log_mass)) > 100, "masses are interpolated, not rounded to the ladder"


def test_a_blind_lens_has_no_sensitivity_and_no_excess(sample):
    class BlindSample(LensSample):
        def examine(self, detector, scene, random):
            return Detections(*np.zeros((5, len(scene)), bool))

    blind = BlindSample(**vars(sample))
    maps = [as_map(blind, lens, Oracle(), 100, measure_map(blind, lens, Oracle(), 100)) for lens in range(2)]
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
    rows = [draw_population(random, sample.hosts[lens], sample.haloes, function) for lens in lenses]
    found = np.concatenate(
        [
            sample.examine(oracle, sample.populated(lenses[i : i + 500], rows[i : i + 500]), random).detected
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
    mu = Exposure.of(maps).expected([function])
    assert -np.expm1(-row.rate_factor * mu).sum() == pytest.approx(row.detected - row.false_positives)


def test_strata_add_up_to_the_whole_population(sample):
    design = Design(Experiment("mass_function", MassFunction(0.05), 400), sample, [true_map(sample, 0)], 0)
    np.testing.assert_allclose(design.weights.sum(0), 1)
    counts = np.array([design._draw(trial)[1].shape[1] for trial in range(len(design.strata))])
    mean = sum(weight * counts[design.strata == stratum].mean() for stratum, (weight,) in enumerate(design.weights))
    assert mean == pytest.approx(sample.hosts[0].mass * MassFunction(0.05).above(), rel=0.015)


def test_eq_7_gives_the_counts_of_the_papers_fit():
    host_mass = 746 / MassFunction().above()
    counts = population_counts(np.array([[4.73e-3, 9.82, 1.04]]), [MassFunction(), MassFunction(log_m_hm=10)])
    np.testing.assert_allclose(100 * host_mass * counts[0], [1.569, 0.408], rtol=5e-3)


def test_the_pseudo_mass_fit_recovers_known_parameters(sample, tmp_path):
    exposure, truth = Exposure.of(true_map(sample, lens) for lens in range(2)), np.array([[5e-3, 9.5, 0.9]])
    functions = [MassFunction(0.01, None, cutoff) for cutoff in np.arange(6, 10.6, 0.5)]
    mu = exposure.expected(functions) + population_counts(truth, functions).T * exposure.host_mass
    row = partial(
        ExcessRow,
        "cutoff",
        None,
        expected=0,
        excess=0,
        excess_error=0,
        collective_excess=0,
        collective_excess_error=0,
        false_positives=0,
        rate_factor=0,
        f_sub=0.01,
        trials=0,
    )
    rows = [
        row(f.log_m_cutoff, detected=count, detected_error=3e-4)
        for f, count in zip(functions, -np.expm1(-mu).sum(1), strict=True)
    ]
    fit = PseudoMassFunction.fit(rows, exposure, "oracle", [0])
    low, high = np.percentile(fit.samples, [16, 84], axis=0)
    assert fit.summary()["converged"]
    assert ((low < truth) & (truth < high)).all()
    assert high[1] - low[1] < 0.5
    fit.save(tmp_path / "fit.json")
    np.testing.assert_array_equal(PseudoMassFunction.load(tmp_path / "fit.json").samples, fit.samples)


def test_maps_survive_their_file(sample, tmp_path):
    maps = [true_map(sample, lens) for lens in range(2)]
    save_maps(tmp_path / "maps.fits", maps)
    for stored, one in zip(read_maps(tmp_path / "maps.fits"), maps, strict=True):
        np.testing.assert_allclose(stored.log_mass, one.log_mass, rtol=1e-6)
        assert (stored.name, stored.host_mass) == (one.name, pytest.approx(one.host_mass))
        assert stored.header == pytest.approx(one.header)
    assert fits.getheader(tmp_path / "maps.fits", maps[1].name)["PIXSCALE"] == 0.1


@pytest.mark.parametrize(
    ("value", "header", "cause"),
    [
        (9.0, {"MASS2TE": None}, "MASS2TE"),
        (1e9, {}, "log10"),
        (0.0, {}, "log10"),
        (9.0, {"FORMATV": 99}, "format 99"),
        (9.0, {"FPRATE": "low"}, "FPRATE"),
    ],
)
def test_faulty_maps_are_refused(tmp_path, value, header, cause):
    fits.writeto(
        tmp_path / "maps.fits",
        np.full((3, 3), value),
        fits.Header({"PIXSCALE": 0.05, "THETA_E": 1, "MASS2TE": 1e12} | header),
    )
    with pytest.raises(InputError, match=cause):
        list(read_maps(tmp_path / "maps.fits"))


def test_a_catalogue_gives_the_same_sample_as_its_keys(device, tmp_path):
    keys = {"seed": 3, "multipoles": 0.01, "device": str(device)}
    path = str(mock(n=3, out=tmp_path, **keys))
    stored, drawn = (
        LensSample.stored(SampleSettings(lenses=2, device=str(device)), path),
        LensSample.drawn(SampleSettings(lenses=2, **keys)),
    )
    assert stored.names == drawn.names
    np.testing.assert_allclose(
        stored.renderer.image(stored.scene).cpu(), drawn.renderer.image(drawn.scene).cpu(), atol=1e-5
    )
    with pytest.raises(InputError, match="instrument cannot be set"):
        LensSample.stored(SampleSettings(instrument="euclid_vis"), path)

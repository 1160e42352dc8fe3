"""Maps, trials and the excess, with oracles in place of a detector so that the right answers are known."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from astropy.io import fits
from astropy.wcs import WCS
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy.special import expit

from detector.detections import Detections
from inference.inputs import read_rate_factor
from sensitivity.excess.experiments import TrialSettings
from sensitivity.excess.measurement import Excess, ExcessRow, own_false_rates
from sensitivity.excess.trials import Design, Experiment, Trials
from sensitivity.maps.adaptive import measure_maps, representative
from sensitivity.maps.completeness import LOG_MASSES, Completeness
from sensitivity.maps.file import read_maps, save_maps
from sensitivity.maps.labels import labelled, map_grid
from sensitivity.maps.ladder import measure_ladder
from sensitivity.maps.map import Exposure, SensitivityMap
from sensitivity.maps.survey import SensitivityMaps
from sensitivity.pseudo_mass import PseudoMassFunction, population_counts
from sensitivity.samples.sample import LensSample, noise_seeds
from sensitivity.samples.selection import SampleSettings
from sensitivity.trials import PopulationTrials, run_trials
from simlens import InputError, MassFunction, load_instrument
from simlens.commands import mock
from simlens.dark_matter.subhaloes import draw_population
from simlens.mocks.settings import SkySettings
from simlens.runtime.shards import Shards
from tests.sensitivity.oracles import Oracle, measured_map, oracle_sample, run_experiments, true_map, true_threshold


@pytest.fixture(scope="module")
def sample():
    return oracle_sample(2)


def measure_excess(sample, maps, oracle, **keys):
    return Excess.of(run_experiments(sample, maps, oracle, **keys), Exposure.of(maps), "oracle")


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
    oracle.host = sample.host(0)
    measured, truth = measured_map(sample, 0, oracle, 400), true_map(sample, 0)
    ratio = measured.expected(MassFunction()) / truth.expected(MassFunction())
    assert oracle.calls == measured.header["CALLS"] <= 400
    assert ratio == pytest.approx(1, abs=tolerance)
    assert 0.01 < measured.header["MUERROR"] < tolerance
    assert np.array_equal(np.isnan(measured.log_mass), np.isnan(truth.log_mass))
    assert len(np.unique(measured.log_mass)) > 100, "masses are interpolated, not rounded to the ladder"


def test_detail_that_a_map_cannot_resolve_still_counts(sample):
    """The true threshold ripples by 0.3 dex rms, and the prediction knows nothing of it."""

    def rippled(x, y, host):
        x, y = (x - host.x) / host.einstein_radius, (y - host.y) / host.einstein_radius
        return true_threshold(np.hypot(x, y)) + 0.6 * np.sin(5 * x + 1) * np.sin(4 * y)

    class RippledSample(LensSample):
        def judge(self, detector, scene, seeds, fresh_noise=False):
            random = np.random.default_rng(seeds[:4, 0])
            mass, x, y = (getattr(scene.subhaloes, name)[:, 0].numpy() for name in ("mass", "x", "y"))
            found = np.log10(mass) + random.logistic(0, 0.1, len(x)) > rippled(x, y, detector.host)
            return Detections(*np.tile(found, (5, 1)))

    oracle, cold = PredictingOracle(), MassFunction()
    oracle.host = sample.host(0)
    x, y, inside = map_grid(oracle.host, 0.1)
    truth = cold.above(rippled(x, y, oracle.host)[inside]).sum()
    maps = (measured_map(RippledSample(**vars(sample) | {"seed": seed}), 0, oracle, 160) for seed in range(8))
    assert np.mean([cold.above(one.log_mass[inside]).sum() for one in maps]) == pytest.approx(truth, rel=0.15)


@given(arrays(float, (8, 30), elements=st.floats(7, 11) | st.just(np.inf)), st.floats(7, 11))
def test_the_map_has_the_mean_area_of_its_draws_below_any_mass(draws, log_mass):
    assert (representative(draws) < log_mass).sum() == pytest.approx((draws < log_mass).sum(1).mean(), abs=0.5)


@given(arrays(float, 30, elements=st.floats(7, 11) | st.just(np.inf)))
def test_a_map_without_doubt_represents_itself(log_mass):
    np.testing.assert_array_equal(representative(np.tile(log_mass, (4, 1))), log_mass)


def test_the_completeness_agrees_with_importance_sampling():
    random, place = np.random.default_rng(0), np.array([0, 0.1, 0.3j])
    model = Completeness(np.outer(LOG_MASSES - 10, [1, 1.2, 0.8]), place)
    weights = model.mean + random.standard_normal((200_000, len(model.mean))) @ model.root
    step, pixel = random.integers(24, 36, 20), random.integers(3, size=20)
    found = random.random(20) < expit(8 * (LOG_MASSES[step] - 10))
    for half in (slice(10), slice(10, 20)):
        model.update(step[half], pixel[half], found[half])
    logits = weights @ model.design.T
    likelihood = expit(np.where(found, logits, -logits)).prod(1)
    np.testing.assert_allclose(model.design @ model.mean, np.average(logits, 0, likelihood), atol=0.06)
    spread = np.linalg.norm(model.design @ model.root.T, axis=1)
    np.testing.assert_allclose(spread, np.cov(logits.T, aweights=likelihood).diagonal() ** 0.5, rtol=0.06)


def test_chance_detections_of_heavy_haloes_promise_no_light_ones(sample):
    class ErraticSample(LensSample):
        def judge(self, detector, scene, seeds, fresh_noise=False):
            random = np.random.default_rng(seeds[:4, 0])
            found = (scene.subhaloes.mass[:, 0].numpy() > 10**10.5) & (random.random(len(scene)) < 0.1)
            return Detections(*np.tile(found, (5, 1)))

    oracle = PredictingOracle()
    oracle.host = sample.host(0)
    for seed in range(6):
        assert np.nanmin(measured_map(ErraticSample(**vars(sample) | {"seed": seed}), 0, oracle, 160).log_mass) >= 10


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


def test_strata_add_up_to_the_whole_population(sample):
    design = Design(Experiment("mass_function", MassFunction(0.05), 400), sample, [true_map(sample, 0)])
    np.testing.assert_allclose(design.weights.sum(0), 1)
    random = np.random.default_rng(0)
    counts = [np.mean([design.draw(stratum, 0, random).shape[1] for _ in range(100)]) for stratum in range(4)]
    mean = counts @ design.weights[:, 0]
    assert mean == pytest.approx(sample.host(0).mass * MassFunction(0.05).above(), rel=0.015)


def test_the_papers_ladder_gives_an_unbiased_map(sample, tmp_path):
    oracle = Oracle(width=0.08)
    ladder = labelled(sample, 0, oracle, measure_ladder(Shards(tmp_path), sample, 0, oracle))
    truth = true_map(sample, 0)
    assert oracle.calls == 21 * np.sum(~np.isnan(truth.log_mass))
    assert (ladder.log_mass - np.where(truth.log_mass < 10.5, truth.log_mass, 0))[
        truth.log_mass < 10.5
    ].mean() == pytest.approx(0, abs=0.03)


def test_plain_trials_give_every_lens_the_same_share(sample):
    maps = [true_map(sample, lens) for lens in range(2)]
    cold, *_ = run_experiments(sample, maps, Oracle(), trials=400, sampling="plain", half_mode_masses=[], cutoffs=[])
    assert np.bincount(cold.lens) == pytest.approx([50, 50], abs=1)
    assert set(cold.weight) == {2}


@given(
    trials=st.integers(1000, 10**6),
    extra=st.integers(0, 10**5),
    cutoffs=st.sets(st.sampled_from([7, 8, 9]), min_size=1),
)
def test_the_experiments_spend_the_calls_that_were_asked_for(trials, extra, cutoffs):
    experiments = TrialSettings(trials=trials, cutoff_trials=extra, cutoffs=tuple(cutoffs)).experiments()
    assert sum(one.trials for one in experiments) == pytest.approx(trials + extra, abs=len(experiments))
    assert len({one.name for one in experiments}) == len(experiments)


def test_a_lens_that_fires_by_itself_gets_a_rate_of_its_own():
    lens = np.arange(3000) % 3
    detected = (lens == 1) & (np.arange(3000) < 60)
    quiet, noisy, _ = own_false_rates(Trials(None, lens, lens, lens, lens, detected, lens), 3, 1e-4)
    assert quiet < 1e-4 and noisy == pytest.approx(0.02, rel=0.4)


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
        scatter_part=0,
        false_positive_part=0,
        collective_part=0,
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
    keys = {"seed": 3, "multipoles": 0.01}
    path = str(mock(n=3, out=tmp_path, device=str(device), **keys))
    stored, drawn = (
        SampleSettings(input=path, lenses=2, device=str(device)).select().lenses,
        LensSample.drawn(SkySettings(**keys), 2, str(device)),
    )
    assert [one.identity for one in stored.lenses] == [one.identity for one in drawn.lenses]
    assert stored.names == drawn.names
    np.testing.assert_allclose(
        stored.lenses[0].renderer.image(stored.scene).cpu(),
        drawn.lenses[0].renderer.image(drawn.scene).cpu(),
        atol=1e-5,
    )
    with pytest.raises(InputError, match="instrument cannot be set"):
        SampleSettings(instrument="euclid_vis", input=path).select()


def test_a_longer_exposure_sees_the_same_sources_deeper():
    hst = load_instrument("hst_acs")
    deep = replace(hst, exposure=10 * hst.exposure, read_noise=10**0.5 * hst.read_noise)
    usual, deeper = (
        SampleSettings(instrument=one, lenses=3, device="cpu").select().lenses for one in ("hst_acs", deep)
    )
    np.testing.assert_allclose(deeper.scene.source.flux, usual.scene.source.flux, rtol=1e-4)
    ratios = [one.lenses[0].renderer.signal_to_noise(one.scene) for one in (deeper, usual)]
    np.testing.assert_allclose(ratios[0] / ratios[1], 10**0.5, rtol=0.01)


def test_maps_measured_together_are_those_measured_alone(sample):
    class SharpSample(LensSample):
        def judge(self, detector, scene, seeds, fresh_noise=False):
            found = (
                scene.subhaloes.mass[:, 0].numpy() * (1 + seeds[:, 0] % 3) > 1e10 * scene.lens.einstein_radius.numpy()
            )
            return Detections(*np.tile(found, (5, 1)))

    sharp = SharpSample(**vars(sample))
    for lens, together in enumerate(measure_maps(sharp, [0, 1], Oracle(), 60)):
        np.testing.assert_array_equal(together.log_mass, measure_maps(sharp, [lens], Oracle(), 60)[0].log_mass)


@pytest.mark.parametrize("offset", [1.2, 5])
def test_trials_on_nearly_blind_lenses_are_skipped_with_the_reason(sample, tmp_path, offset):
    oracle, maps = Oracle(), SensitivityMaps([true_map(sample, lens, offset) for lens in range(2)])
    run_trials(sample, maps, oracle).save(tmp_path)
    trials = PopulationTrials.load(tmp_path)
    assert oracle.calls == len(sample), "only the check that the detector suits the lenses"
    assert "skipped" in str(trials) and trials.pseudo_mass_function is None
    assert trials.excess.cold.expected == pytest.approx(maps.expected().sum(), rel=0.01)
    assert trials.summary()["excess"]["cdm"]["excess"] is None
    assert read_rate_factor(tmp_path / "excess.csv", Exposure.of(maps)).population_term is None


def test_a_population_cannot_take_away_more_detections_than_the_maps_expect(sample):
    exposure = Exposure.of(true_map(sample, lens, 0.6) for lens in range(2))
    empty = dict.fromkeys(ExcessRow.__dataclass_fields__, 0) | {"log_m_hm": None, "log_m_cutoff": None, "f_sub": 0.01}
    fit = PseudoMassFunction.fit([ExcessRow(**empty | {"detected_error": 0.01})], exposure, "oracle", [0])
    assert fit.extra_detections.min() == pytest.approx(-exposure.expected([MassFunction()]).sum(), rel=0.05)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"haloes": {"concentration_factor": 2}}, "another halo"),
        ({"detector": Oracle(fingerprint="b")}, "another detector"),
    ],
)
def test_trials_refuse_maps_that_were_made_otherwise(sample, change, cause):
    with pytest.raises(InputError, match=cause):
        run_trials(sample, SensitivityMaps([true_map(sample, 0)]), **{"detector": Oracle()} | change)


@given(
    name=st.text(st.characters(exclude_categories=["Cs"]), min_size=1, max_size=90)
    | st.sampled_from(["a' / b", " a&", "%41 "])
)
def test_any_name_and_band_survive_the_file(tmp_path, name):
    save_maps(tmp_path / "maps.fits", [SensitivityMap(name, np.full((2, 2), 9.0), 0.05, 1, 1e12, {"BAND": name})])
    (stored,) = read_maps(tmp_path / "maps.fits")
    assert stored.name == stored.header["BAND"] == name


def test_a_mocks_map_has_a_unit_and_lies_on_its_exported_cutout(sample, tmp_path):
    save_maps(tmp_path / "maps.fits", [one := true_map(sample, 0)])
    header, middle, host = fits.getheader(tmp_path / "maps.fits", 1), len(one.log_mass) // 2, sample.host(0)
    place = WCS(header).pixel_to_world(middle + 10, middle)
    assert (place.ra.wrap_at("180d").arcsec, place.dec.arcsec) == pytest.approx((-host.x - 1, host.y), abs=1e-5)
    assert header["BUNIT"] == "dex(solMass)"
    assert next(read_maps(tmp_path / "maps.fits")).wcs == pytest.approx(one.wcs)

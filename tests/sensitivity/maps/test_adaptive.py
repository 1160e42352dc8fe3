"""Maps from few verdicts, with oracles in place of a detector so that the right answers are known."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy import stats

from detector.detections import Detections
from sensitivity.maps.adaptive import MapSearch, measure_maps, representative
from sensitivity.maps.labels import map_grid
from sensitivity.samples.sample import LensSample
from simlens import MassFunction, Subhaloes
from tests.sensitivity.oracles import Oracle, PredictingOracle, measured_map, true_map, true_threshold


def masses(scene):
    return np.zeros(len(scene)) if scene.subhaloes is None else scene.subhaloes.mass[:, 0].numpy()


@pytest.mark.parametrize(("kind", "tolerance"), [(PredictingOracle, 0.06), (Oracle, 0.1)])
def test_verdicts_set_the_map(sample, kind, tolerance):
    oracle = kind(width=0.08)
    oracle.host = sample.host(0)
    measured, truth = measured_map(sample, 0, oracle, 400), true_map(sample, 0)
    ratio = measured.expected(MassFunction()) / truth.expected(MassFunction())
    assert oracle.calls == measured.header["CALLS"] <= 400
    assert ratio == pytest.approx(1, abs=2 * measured.header["MUERROR"])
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
            random, haloes = (
                np.random.default_rng(seeds[:4, 0]),
                scene.subhaloes or Subhaloes.of([[1]] * len(scene), 0, 0),
            )
            mass, x, y = (getattr(haloes, name)[:, 0].numpy() for name in ("mass", "x", "y"))
            found = np.log10(mass) + random.logistic(0, 0.1, len(x)) > rippled(x, y, detector.host)
            return Detections(*np.tile(found, (5, 1)))

    oracle, cold = PredictingOracle(), MassFunction()
    oracle.host = sample.host(0)
    x, y, inside = map_grid(oracle.host, 0.1)
    truth = cold.above(rippled(x, y, oracle.host)[inside]).sum()
    maps = (measured_map(RippledSample(**vars(sample) | {"seed": seed}), 0, oracle, 160) for seed in range(16))
    ratios, errors = np.array(
        [(cold.above(one.log_mass[inside]).sum() / truth, one.header["MUERROR"]) for one in maps]
    ).T
    assert ratios.mean() == pytest.approx(1, abs=0.06), "2.5 standard errors"
    assert 0.005 < stats.chi2(16).cdf(np.square((ratios - 1) / errors).sum()) < 0.995, "the stated errors are right"


@given(arrays(float, (8, 30), elements=st.floats(7, 11) | st.just(np.inf)), st.floats(7, 11))
def test_the_map_has_the_mean_area_of_its_draws_below_any_mass(draws, log_mass):
    assert (representative(draws) < log_mass).sum() == pytest.approx((draws < log_mass).sum(1).mean(), abs=0.5)


@given(arrays(float, 30, elements=st.floats(7, 11) | st.just(np.inf)))
def test_a_map_without_doubt_represents_itself(log_mass):
    np.testing.assert_array_equal(representative(np.tile(log_mass, (4, 1))), log_mass)


def test_chance_detections_of_heavy_haloes_promise_no_light_ones(sample):
    class ErraticSample(LensSample):
        def judge(self, detector, scene, seeds, fresh_noise=False):
            random = np.random.default_rng(seeds[:4, 0])
            found = (masses(scene) > 10**10.5) & (random.random(len(scene)) < 0.1)
            return Detections(*np.tile(found, (5, 1)))

    oracle = PredictingOracle()
    oracle.host = sample.host(0)
    for seed in range(6):
        assert np.nanmin(measured_map(ErraticSample(**vars(sample) | {"seed": seed}), 0, oracle, 160).log_mass) >= 10


def test_maps_measured_together_are_those_measured_alone(sample):
    class SharpSample(LensSample):
        def judge(self, detector, scene, seeds, fresh_noise=False):
            found = masses(scene) * (1 + seeds[:, 0] % 3) > 1e10 * scene.lens.einstein_radius.numpy()
            return Detections(*np.tile(found, (5, 1)))

    sharp = SharpSample(**vars(sample))

    def measured(*lenses):
        return measure_maps([MapSearch(sharp, lens, Oracle(), 60) for lens in lenses], Oracle())

    for lens, together in enumerate(measured(0, 1)):
        np.testing.assert_array_equal(together.log_mass, measured(lens)[0].log_mass)


def test_a_lens_on_which_the_detector_always_fires_gets_a_blind_map(sample):
    one = measured_map(sample, 0, Oracle(false_rate=1), 40)
    assert one.reach(11) == one.expected(MassFunction()) == 0 and one.header["FPRATE"] > 0.8

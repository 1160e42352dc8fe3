import numpy as np
import pytest
import torch
from scipy import stats

from simlens import MassFunction, distances
from simlens.mocks.populations import UNIFORMS, Population, draw_lenses


def lenses(library, hst, count=20_000, multipoles=0.0, **keys):
    uniforms = np.random.default_rng(0).random((count, UNIFORMS))
    small = type(library)(library.stamps[:1], library.half_light_radius[:1], library.names[:1], library.splits[:1])
    return draw_lenses(Population(**keys).resolved(), uniforms, small, np.zeros(1), distances(), hst, multipoles)


def test_the_collett_population_is_near_his_catalogue(library, hst):
    scene, signal_to_noise = lenses(library, hst)
    for values, published, tolerance in (
        (scene.geometry.z_lens, [0.35, 0.53, 0.86], 0.09),
        (scene.geometry.z_source, [1.21, 1.97, 2.86], 0.22),
        (scene.lens.einstein_radius, [0.88, 1.05, 1.32], 0.04),
        (scene.lens.axis_ratio, [0.66, 0.76, 0.89], 0.06),
        (scene.source.half_light_radius, [0.05, 0.13, 0.33], 0.03),
    ):
        np.testing.assert_allclose(np.percentile(values, [16, 50, 84]), published, atol=tolerance)
    assert 0.8 <= scene.lens.einstein_radius.min() < scene.lens.einstein_radius.max() <= 1.6
    assert scene.lens.axis_ratio.min() >= 0.5
    assert 50 <= signal_to_noise.min() < signal_to_noise.max() <= 300
    assert (
        torch.hypot(scene.source.x - scene.lens.x, scene.source.y - scene.lens.y) < 0.205 * scene.lens.einstein_radius
    ).all()
    assert float(scene.host_mass.mean()) * MassFunction().above() == pytest.approx(370, rel=0.2)


def test_wide_priors_and_multipole_levels(library, hst):
    scene, _ = lenses(library, hst, 3000, 0.03, model="wide")
    assert stats.kstest(scene.lens.einstein_radius, stats.uniform(0.7, 1).cdf).pvalue > 0.001
    assert stats.kstest(scene.lens.multipole_amplitude.ravel(), stats.uniform(0, 0.03).cdf).pvalue > 0.001
    assert (scene.geometry.z_source > scene.geometry.z_lens).all()

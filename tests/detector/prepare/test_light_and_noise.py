"""The parts of a band's preparation, against closed forms and the truth of mocks."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage, special

import simlens as sl
from detector.fit.photometry import galaxy_photometry
from detector.prepare.artefacts import blank, spikes
from detector.prepare.band import Band
from detector.prepare.cutouts import Hints
from detector.prepare.gaussians import Gaussians
from detector.prepare.noise import Noise


@pytest.mark.parametrize("spill", [0.05, 0.1])
def test_whitening_makes_correlated_noise_independent_and_keeps_flux(spill):
    side = np.array([spill, 1 - 2 * spill, spill])
    picture = ndimage.correlate(np.random.default_rng(0).normal(size=(200, 200)), np.outer(side, side), mode="wrap")
    noise = Noise.of(picture, np.ones_like(picture))
    assert noise.correlation == pytest.approx(side[1:] @ side[:-1] / (side @ side), abs=0.02)
    assert noise.scatter == pytest.approx(side @ side, rel=0.03)
    white = noise.whitened(picture)
    for axis in (0, 1):
        assert abs((white * np.roll(white, 1, axis)).mean() / white.var()) < 0.04
    assert white.var() == pytest.approx(noise.variance, rel=0.1)
    assert noise.whitened(np.pad([[5.0]], 8)).sum() == pytest.approx(5)


@given(major=st.floats(1, 8), ratio=st.floats(0.6, 1), angle=st.floats(0, 3), x=st.floats(-5, 5))
def test_a_gaussian_has_its_flux_and_its_place(major, ratio, angle, x):
    one = Gaussians(*np.array([[x], [2.3], [major], [major * ratio], [angle], [7.0]]))
    picture, (up, across) = one.picture((101, 101)), np.indices((101, 101)) - 50
    assert picture.sum() == pytest.approx(7, rel=1e-3)
    np.testing.assert_allclose([(picture * axis).sum() / 7 for axis in (across, up)], [x, 2.3], atol=0.01)
    np.testing.assert_allclose(one.at(across.ravel(), up.ravel())[0], picture.ravel(), atol=1e-4 * picture.max())


@pytest.mark.parametrize("seed", range(4))
def test_cosmic_rays_and_hot_pixels_are_masked_and_a_knot_is_not(scene, hst, seed):
    psf = sl.Renderer(hst, "cpu").observe(scene).psf[0].numpy()
    points = np.zeros((80, 80))
    points[20, 20], points[20, 60] = np.array([30, 300]) / psf.max()
    image = ndimage.convolve(points, psf) + np.random.default_rng(seed).normal(size=points.shape)
    image[60, 15] += 30
    image[60, 40] -= 30
    image[[50, 51, 52, 53], [60, 61, 61, 62]] += [40, 90, 60, 30]
    mask, _ = spikes(image, np.ones_like(image), psf)
    assert mask[[60, 60, 50, 51, 52, 53], [15, 40, 60, 61, 61, 62]].all()
    assert not mask[:40].any()


def test_a_filled_edge_is_masked_and_a_model_without_noise_is_not(scene, hst):
    renderer = sl.Renderer(hst, "cpu")
    image = renderer.observe(scene).image[0].numpy()
    assert not blank(image).any()
    image[:, :20] = 0
    assert blank(image)[:, :20].all() and not blank(image)[:, 22:].any()
    model = renderer.image(scene)[0].numpy()
    assert not blank(np.where(model > 1e-3 * model.max(), model, 0)).any()


@pytest.mark.parametrize("radius", [0.6, 1.5])
def test_a_de_vaucouleurs_galaxy_gets_its_total_flux_and_half_light_radius(scene, hst, radius):
    """The frame holds only part of its light."""
    observation = sl.Renderer(hst, "cpu").observe(scene)
    distance, b = np.hypot(*np.indices((896, 896)) - 447.5) * 0.05 / 7, special.gammaincinv(8, 0.5)
    light = np.exp(-b * (distance / radius) ** 0.25) * b**8 / (8 * np.pi * special.gamma(8) * radius**2)
    light = 300 * 0.05**2 * light.reshape(128, 7, 128, 7).mean((1, 3))
    sigma = float(observation.noise.median())
    image = ndimage.convolve(light, observation.psf[0].numpy()) + np.random.default_rng(0).normal(0, sigma, light.shape)
    planes = {"image": image, "noise": np.full_like(image, sigma)}
    planes = {name: observation.image.new_tensor(plane)[None] for name, plane in planes.items()}
    band = Band.of(replace(observation, has_lens_light=observation.has_lens_light | True, **planes), Hints())
    flux, size = galaxy_photometry(band.foreground, 0.05)
    assert flux * band.unit == pytest.approx(300, rel=0.05)
    assert size == pytest.approx(radius, rel=0.1)

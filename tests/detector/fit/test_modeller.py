"""Whole fits of mocks that have the troubles of real images."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import ndimage

import simlens as sl
from detector.fit.modeller import fit_lens
from detector.fit.settings import ModelSettings
from detector.prepare.cutouts import Hints
from detector.statuses import advice

SIDE = 88
Y, X = (np.indices((SIDE, SIDE)) - (SIDE - 1) / 2) * 0.05


def fitted(observation, **hints):
    return fit_lens([(observation, Hints(**hints))], ModelSettings(effort="quick"))


def observed(scene, camera, size=SIDE, **keys):
    return sl.Renderer(replace(camera, size=size, **keys), "cpu", keep_lens_light=scene.light is not None).observe(
        scene
    )


def plus(observation, light):
    """With `light`, in units of the sky noise and before the PSF."""
    seen = ndimage.convolve(light, observation.psf[0].numpy(), mode="nearest")
    return replace(observation, image=observation.image + observation.noise.min() * torch.tensor(seen).float())


def assert_radius(fit, radius=1.1):
    assert (fit.status, fit.mass.einstein_radius) == ("ok", pytest.approx(radius, rel=0.03))


@pytest.fixture(scope="module")
def lit(scene):
    return replace(scene, light=sl.LensLight.of(flux=150, half_light_radius=1.0))


@pytest.fixture(scope="module")
def bare(scene, library):
    return replace(scene, source=sl.Source.of(library, 12, half_light_radius=0.15, flux=6, x=0.15))


@pytest.fixture(scope="module")
def arcs(bare, hst):
    return observed(bare, hst)


def test_a_lens_is_recovered_within_its_errors_and_leaves_noise(lit, hst, device):
    observation = observed(lit, hst)
    fit = fitted(observation.to(device))
    assert_radius(fit)
    for name, error in fit.mass.errors.items():
        assert getattr(fit.mass, name) == pytest.approx(float(getattr(lit.lens, name)), abs=3 * error), name
    residual = (observation.image[0].numpy() - fit.bands[0].model) / observation.noise[0].numpy()
    assert residual.std() == pytest.approx(1, abs=0.05)
    assert max(fit.peak_sigma, fit.negative_peak_sigma) < 4


def test_a_thin_ring_without_its_galaxy_is_found(scene, hst):
    assert_radius(fitted(observed(scene, hst)))


def test_an_edge_on_disc_is_not_read_as_a_source(lit, hst):
    along, up = X * np.cos(0.5) + Y * np.sin(0.5), Y * np.cos(0.5) - X * np.sin(0.5)
    assert_radius(fitted(plus(observed(lit, hst), 150 * np.exp(-np.hypot(along - 0.003, (up + 0.036) / 0.15) / 0.5))))


def with_companion(lit, hst, radius, x, y, peak):
    """A pseudo-Jaffe halo that ends far away is an isothermal sphere."""
    extent, geometry = 100.0, lit.geometry
    mass = np.pi * float(geometry.critical_density) * radius * extent
    halo = sl.Subhaloes.of(mass, x, y, extent * float(geometry.kpc_per_arcsec), sl.PseudoJaffe())
    return plus(observed(lit.with_subhaloes(halo), hst), peak * np.exp(-np.hypot(X - x, Y - y) / 0.08))


@pytest.mark.parametrize(
    ("main", "companion", "peak"),
    [(0.7, (0.45, 0.55, 0.2), 120), (1.1, (0.12, -1.2, 1.1), 100)],
    ids=["twin", "satellite"],
)
def test_a_second_galaxy_gets_light_and_mass(lit, hst, main, companion, peak):
    lens = replace(lit.lens, einstein_radius=lit.lens.einstein_radius * main / 1.1)
    fit = fitted(with_companion(replace(lit, lens=lens), hst, *companion, peak))
    assert fit.status == "ok"
    assert max(fit.peak_sigma, fit.negative_peak_sigma) < 4
    ((radius, *place),), (band,) = fit.mass.companions, fit.bands
    assert radius == pytest.approx(companion[0], rel=0.3)
    assert radius + fit.mass.einstein_radius == pytest.approx(main + companion[0], rel=0.05)
    np.testing.assert_allclose(place, companion[1:], atol=0.05)
    distance, seen = np.hypot(X - companion[1], Y - companion[2]), band.observation
    residual = ((seen.image[0] - torch.tensor(band.model)) / seen.noise[0])[
        torch.tensor(distance < 0.6) & ~seen.mask[0]
    ]
    assert residual.square().mean() < 1.3
    assert band.foreground[distance < 0.2].sum() > 0.5 * seen.image[0].numpy()[distance < 0.2].sum()


@pytest.mark.parametrize(
    "light", [X * 2 / X.max(), 3 + 0 * X, 8 * np.exp(-np.hypot(X, Y) / 0.6)], ids=["slope", "level", "leftover"]
)
def test_light_left_in_a_subtracted_image_is_fitted(arcs, light):
    fit = fitted(plus(arcs, light))
    assert_radius(fit)
    assert max(fit.peak_sigma, fit.negative_peak_sigma) < 4
    left = (fit.bands[0].galaxy + fit.bands[0].foreground) / float(arcs.noise.min()) - light
    assert left.std() < 0.3 and abs(left.mean()) < 0.15


def test_a_twin_that_outshines_the_lens_galaxy_is_not_read_as_a_source(lit, hst):
    lens = replace(lit.lens, einstein_radius=lit.lens.einstein_radius * 0.7 / 1.1)
    fit = fitted(with_companion(replace(lit, lens=lens), hst, 0.45, 0.55, 0.2, 600))
    assert fit.status == "ok"
    assert fit.mass.companions[0, 0] + fit.mass.einstein_radius == pytest.approx(1.15, rel=0.05)


def test_cosmic_rays_and_a_filled_edge_are_masked(lit, hst):
    observation, hits = observed(lit, hst), np.random.default_rng(0).integers(10, SIDE, (2, 25))
    observation.image[0, *hits] += 60 * observation.noise[0, *hits]
    observation.image[..., :8] = 0
    fit = fitted(observation)
    assert_radius(fit)
    mask = fit.bands[0].observation.mask[0]
    assert mask[*hits].all() and mask[:, :8].all() and mask.float().mean() < 0.2


def test_a_lensed_quasar_is_refused_by_name(lit, hst):
    points = np.zeros((SIDE, SIDE))
    points[[64, 24, 52, 35], [52, 37, 23, 64]] = 3000, 2000, 2500, 1200
    faint = replace(lit, source=replace(lit.source, flux=lit.source.flux / 10))
    assert fitted(plus(observed(faint, hst), points)).status == "lensed_quasar"


def test_a_subtracted_galaxy_that_is_said_to_be_present_is_missed_by_name(arcs):
    assert fitted(replace(arcs, has_lens_light=torch.tensor([True]))).status == "no_lens_galaxy"


def test_two_bands_give_one_mass_and_their_offset(scene, hst, device):
    """The second has larger pixels, is turned by a quarter, and has lost its first column."""
    second = observed(scene, hst, 57, pixel_scale=0.08)
    planes = {name: getattr(second, name).rot90(1, (1, 2))[:, :, 1:] for name in ("image", "noise", "mask")}
    second = replace(second, psf=second.psf.rot90(1, (1, 2)), **planes)
    images = [
        (observed(scene, hst).to(device), Hints(sky_axes=np.eye(2))),
        (second.to(device), Hints(sky_axes=np.array([[0.0, -1], [1, 0]]))),
    ]
    fit = fit_lens(images, ModelSettings(effort="quick"))
    assert_radius(fit)
    np.testing.assert_allclose(fit.bands[1].offset, [0, 0.04], atol=0.01)
    np.testing.assert_allclose(fit.bands[1].to_frame @ [27, 28, 1], 0, atol=0.01)
    assert all(band.chi_squared_per_cell < 1.2 for band in fit.bands)


@pytest.mark.parametrize(
    ("radius", "scale", "size"), [(0.4, 0.02, 100), (3, 0.13, 72), (0.4, 0.05, 48), (3, 0.05, 180)]
)
def test_the_ends_of_the_range_are_fitted(lit, hst, radius, scale, size):
    lens = replace(lit.lens, einstein_radius=lit.lens.einstein_radius * radius / 1.1)
    mock = replace(lit, lens=lens, light=sl.LensLight.of(flux=100 * radius, half_light_radius=radius))
    assert_radius(fitted(observed(mock, hst, size, pixel_scale=scale)), radius)


@pytest.mark.parametrize("has_galaxy", [False, True])
def test_an_image_without_arcs_is_never_ok(lit, hst, has_galaxy):
    dark = replace(
        lit, source=replace(lit.source, flux=1e-6 * lit.source.flux), light=lit.light if has_galaxy else None
    )
    assert fitted(observed(dark, hst)).status in ("signal_to_noise_too_low", "not_a_lens")


@pytest.fixture(scope="module")
def double(scene, lit, hst):
    """With the brighter ring of a second source, such as a larger lens would make."""
    outer = replace(scene.lens, einstein_radius=scene.lens.einstein_radius * 1.8 / 1.1)
    inner = replace(lit.lens, einstein_radius=lit.lens.einstein_radius * 0.7 / 1.1)
    observation = observed(replace(lit, lens=inner), hst, 110)
    ring = sl.Renderer(replace(hst, size=110), "cpu").image(replace(scene, lens=outer))
    return replace(observation, image=observation.image + ring)


def test_without_hints_the_inner_ring_is_missed(double):
    fit = fitted(double)
    assert fit.mass.einstein_radius > 1


@pytest.mark.parametrize(
    "hints", [{"einstein_radius": 0.75}, {"images": ((15, 2), (-13, -2))}], ids=["radius", "images"]
)
def test_a_hint_picks_the_right_ring(double, hints):
    assert fitted(double, **hints).mass.einstein_radius == pytest.approx(0.7, rel=0.05)


@pytest.mark.parametrize("has_galaxy", [False, True])
@pytest.mark.parametrize("plane", ["mask", "image"])
def test_a_masked_or_constant_image_gets_a_status(arcs, plane, has_galaxy):
    empty = replace(arcs, has_lens_light=torch.tensor([has_galaxy]), **{plane: torch.ones_like(getattr(arcs, plane))})
    assert advice(fitted(empty).status)


def test_a_mock_without_noise_gets_its_model(arcs, bare, hst):
    fit = fitted(replace(arcs, image=sl.Renderer(replace(hst, size=SIDE), "cpu").image(bare)))
    assert_radius(fit)

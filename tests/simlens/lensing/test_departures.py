"""Twists, satellites, knots and Sérsic light, each against lenstronomy or a closed form."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from lenstronomy.LensModel.lens_model import LensModel
from lenstronomy.LightModel.light_model import LightModel
from lenstronomy.Util.param_util import phi_q2_ellipticity
from scipy.special import gammaincinv

from simlens import Lens, LensLight, Renderer
from simlens.lensing import twist
from simlens.lensing.grid import Grid
from simlens.lensing.knots import Knots
from simlens.lensing.ray_tracing import galaxy_light
from simlens.lensing.satellite import Satellite
from simlens.lensing.sersic import Sersics
from simlens.profiles import power_law


def columns(*values, shape=(1, 1)):
    return torch.tensor(values, dtype=torch.float64).view(-1, *shape)


def twist_derivatives(radius, slope, ratio, turn, gradient):
    """Points on a circle about a lens with θ_E = 1.2 and its axis at 0.4, and the twist's convergence and curl."""
    angle = torch.arange(64, dtype=torch.float64) * np.pi / 32
    x, y = (radius * angle.cos()).requires_grad_(), (radius * angle.sin()).requires_grad_()
    deflection = twist.deflection(x, y, *columns(1.2, slope, ratio, 0.4, turn, gradient, shape=(1,)))
    (xx, xy), (yx, yy) = (torch.autograd.grad(part.sum(), (x, y), retain_graph=True) for part in deflection)
    return x.detach(), y.detach(), (xx + yy) / 2, xy - yx


@pytest.mark.parametrize("slope", [1.7, 2.0, 2.3])
@pytest.mark.parametrize(("turn", "gradient"), [(0.05, 0.0), (0.0, 0.004)])
@pytest.mark.parametrize("radius", [0.5, 2.5])
def test_a_twist_turns_and_flattens_the_power_law(slope, turn, gradient, radius):
    x, y, found, curl = twist_derivatives(radius, slope, 0.98, turn, gradient)
    folds = np.log(radius / 1.2)
    changed = power_law.convergence(x, y, 1.2, slope, 0.98 + gradient * folds, 0.4 + turn * folds)
    expected = changed - power_law.convergence(x, y, 1.2, slope, 0.98, 0.4)
    assert (found - expected).abs().max() < 0.07 * expected.abs().max()
    assert curl.abs().max() < 1e-10


def test_a_twist_vanishes_at_the_einstein_radius_and_adds_no_mass():
    assert twist_derivatives(1.2, 2.1, 0.6, 0.3, 0.2)[2].abs().max() < 1e-10
    inside = twist_derivatives(0.4, 2.1, 0.6, 0.3, 0.2)[2]
    assert abs(inside.mean()) < 1e-10 and inside.max() > 0.1


def test_a_satellite_is_lenstronomys_pseudo_jaffe():
    x, y = np.random.default_rng(0).uniform(-2, 2, (2, 1, 10, 10))
    ours = Satellite(*columns(0.1, 0.4, 0.9, -0.3, shape=(1,))).deflection(torch.tensor(x), torch.tensor(y))
    core = 1e-4
    keys = {"sigma0": 0.1 / (2 * core), "Ra": core, "Rs": 0.4, "center_x": 0.9, "center_y": -0.3}
    theirs = LensModel(["PJAFFE"]).alpha(x.ravel(), y.ravel(), [keys])
    np.testing.assert_allclose(torch.stack(ours).flatten(1), theirs, rtol=2e-3)


@pytest.mark.parametrize("index", [0.5, 1.0, 2.5, 6.0])
def test_sersic_light_is_lenstronomys(device, index):
    grid = Grid(160, 200, 0.025, 1)
    ours = Sersics(*columns(7, 0.9, index, 0.4, 0.6, 0, 0.03, -0.02)).to(device).image(grid)[0].cpu().numpy()
    x, y = np.meshgrid(*(axis.numpy() for axis in grid.axes(torch.zeros(1, dtype=torch.float64))))
    shape = dict(zip(("e1", "e2"), phi_q2_ellipticity(0.6, 0.4), strict=True))
    # lenstronomy takes b to be a straight line in n, so its radius is changed to give the same profile.
    radius = 0.9 * ((1.9992 * index - 0.3271) / gammaincinv(2 * index, 0.5)) ** index
    keys = [{"amp": 1, "R_sersic": radius, "n_sersic": index, "center_x": 0.03, "center_y": -0.02, **shape}]
    model = LightModel(["SERSIC_ELLIPSE"])
    theirs = model.surface_brightness(x, y, keys).reshape(x.shape) * 7 * 0.025**2 / model.total_flux(keys)[0]
    away = np.hypot(x, y) > 0.4
    np.testing.assert_allclose(ours[away], theirs[away], rtol=5e-3, atol=1e-5 * theirs.max())


def test_a_sersic_index_of_4_is_the_plain_lens_galaxy(hst):
    lens, light = Lens.of(1, axis_ratio=0.7, position_angle=0.5, x=0.02), LensLight.of(100, 1.3)
    composed = replace(light, components=Sersics(*columns(1, 1.3, 4, 0.7, 0.5, 0, 0.02, 0)))
    plain = galaxy_light(light, lens, hst.grid)
    torch.testing.assert_close(galaxy_light(composed, lens, hst.grid), plain, rtol=1e-4, atol=0)


def test_isophotes_turn_as_stated_and_keep_the_flux():
    grid = Grid(400, 400, 0.02, 1)
    twisted, straight = (Sersics(*columns(1, 0.5, 1, 0.6, 0.2, turn, 0, 0)).image(grid)[0] for turn in (0.3, 0))
    x, y = grid.axes(twisted)
    place = x + 1j * y[:, None]
    ring = (place.abs() - 0.5 * np.e).abs() < 0.04
    assert float((twisted * place**2)[ring].sum().angle() / 2) == pytest.approx(0.5, abs=0.01)
    assert [float(twisted.sum()), float(straight.sum())] == pytest.approx([1, 1], abs=2e-3)


def test_a_star_keeps_its_flux_and_place_anywhere_in_a_pixel(hst):
    for x in np.linspace(1, 1.025, 5):
        star = Sersics(*columns(3, 0, 0.5, 1, 0, 0, x, 0.004)).image(hst.grid.of_rays)[0]
        assert float(star.sum()) == pytest.approx(3, rel=0.03)
        assert float((star * hst.grid.axes(star)[0]).sum() / star.sum()) == pytest.approx(x, abs=1e-3)


def test_a_tiny_knot_has_the_magnification_of_a_point(device, scene, hst):
    """Behind an isothermal sphere, the two images of a point at β sum to 2θ_E/β."""
    offset = torch.polar(torch.linspace(0.1, 0.5, 12, dtype=torch.float64), torch.arange(12.0).double())[:, None]
    knots = Knots(
        torch.ones(12, 1).double(), torch.full((12, 1), 1e-3).double(), offset.real - 0.06, offset.imag + 0.02
    )
    many = scene[[0] * 12]
    image = Renderer(hst, device).image(replace(many, lens=Lens.of(1.0), source=replace(many.source, knots=knots)))
    np.testing.assert_allclose(image.sum((1, 2)).cpu() / 4, 2 / offset[:, 0].abs(), rtol=0.03)


def test_a_resolved_knot_is_a_gaussian():
    grid = Grid(60, 60, 0.01, 1)
    x, y = grid.axes(torch.zeros(1, dtype=torch.float64))
    rays = torch.stack(torch.broadcast_tensors(0.8 * x + 0.3 * y[:, None], 0.3 * x + 0.4 * y[:, None]))[None]
    found = Knots(*columns(0.4, 0.1, 0.05, -0.02)).brightness(rays)
    expected = 0.4 / (0.02 * np.pi) * (-((rays[:, 0] - 0.05) ** 2 + (rays[:, 1] + 0.02) ** 2) / 0.02).exp()
    torch.testing.assert_close(found, expected, rtol=0, atol=2e-3 * float(expected.max()))

from dataclasses import replace

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st
from lenstronomy.LightModel.light_model import LightModel
from lenstronomy.Util.param_util import phi_q2_ellipticity

from simlens import Lens, LensLight, Subhaloes
from simlens.lensing.grid import Grid
from simlens.lensing.halo_field import AngularHaloes, direct_deflection, fast_deflection
from simlens.lensing.ray_tracing import Plan, galaxy_light, trace_smooth
from simlens.profiles.haloes import NFW, PseudoJaffe, TruncatedNFW


@given(
    count=st.sampled_from([1, 8, 9, 60, 1500]),
    supersampling=st.integers(1, 3),
    profile=st.sampled_from([NFW(), TruncatedNFW(), PseudoJaffe()]),
    seed=st.integers(0, 99),
)
def test_no_halo_is_dropped(device, scene, count, supersampling, profile, seed):
    random, grid = np.random.default_rng(seed), Grid(10, 13, 0.05, supersampling)
    # All on one side, so that each one's pull adds up.
    subhaloes = Subhaloes.of(
        np.full(count, 1e8), random.uniform(0.5, 2, count), random.uniform(-1, 1, count), profile=profile
    )
    haloes = AngularHaloes.of(subhaloes, scene.geometry).to(device, torch.float32)
    x, y = grid.axes(haloes.x)
    exact = torch.stack(direct_deflection(haloes, x[None], y[:, None]), 1)
    assert (fast_deflection(haloes, grid, 2.0) - exact).abs().max() < 0.01 * exact.abs().max()


@given(
    q=st.floats(0.2, 1),
    slope=st.floats(1.5, 2.5),
    angle=st.floats(0, 3.2),
    x=st.floats(-4, 4),
    elliptical=st.booleans(),
)
def test_the_interpolated_smooth_lens_matches_the_exact_one(device, scene, q, slope, angle, x, elliptical):
    lens = Lens.of(
        1.3,
        slope=slope,
        axis_ratio=q,
        position_angle=angle,
        x=x,
        shear_1=0.05,
        multipole_amplitude=[0.03] * 3,
        elliptical_multipoles=elliptical,
    )
    grid, scene = Grid(30, 50, 0.1, 2), replace(scene, lens=lens)
    fast = trace_smooth(lens.to(device, torch.float32), grid, Plan.of(scene))
    exact = trace_smooth(lens.to(device), grid, Plan.of(scene, exact=True))
    across, up = grid.axes(exact)
    assert (fast - exact)[..., torch.hypot(across - x, up[:, None]) > 0.5].abs().max() < 1e-4


def test_lens_light_matches_lenstronomy(device):
    lens, light = Lens.of(1.0, axis_ratio=0.7, position_angle=0.5, x=0.1), LensLight.of(100, 0.6)
    grid = Grid(40, 40, 0.05, 1)
    x, y = (axis.numpy() for axis in torch.meshgrid(*grid.axes(lens.x), indexing="xy"))
    e1, e2 = phi_q2_ellipticity(0.5, 0.7)
    model, keys = (
        LightModel(["SERSIC_ELLIPSE"]),
        [{"amp": 1, "R_sersic": 0.6, "n_sersic": 4, "e1": e1, "e2": e2, "center_x": 0.1}],
    )
    expected = (
        model.surface_brightness(x.ravel(), y.ravel(), keys).reshape(40, 40) * 100 / model.total_flux(keys)[0] * 0.05**2
    )
    away = np.hypot(x - 0.1, y) > 0.2
    np.testing.assert_allclose(
        galaxy_light(light.to(device), lens.to(device), grid)[0].cpu().numpy()[away],
        expected[away],
        rtol=0.01,
    )

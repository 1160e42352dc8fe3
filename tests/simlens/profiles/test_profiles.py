import math
from dataclasses import replace

import mpmath
import numpy as np
import pytest
import torch
from astropy.cosmology import FlatLambdaCDM
from hypothesis import given
from hypothesis import strategies as st
from lenstronomy.Cosmo.lens_cosmo import LensCosmo
from lenstronomy.LensModel.lens_model import LensModel
from lenstronomy.Util.param_util import phi_q2_ellipticity
from scipy.integrate import quad

from simlens import Lens, Scene, Subhaloes, distances
from simlens.lensing.halo_field import AngularHaloes, direct_deflection
from simlens.lensing.ray_tracing import smooth_deflection
from simlens.profiles import power_law
from simlens.profiles.haloes import NFW, PseudoJaffe, TruncatedNFW, nfw_mass

X, Y = np.random.default_rng(0).uniform(-2.5, 2.5, (2, 200))
PROFILES = [NFW(), TruncatedNFW(3.0), PseudoJaffe()]


def rays(device, x=X, y=Y):
    return [
        torch.tensor(np.reshape(v, (1, 1, -1)), dtype=torch.float64, device=device, requires_grad=True) for v in (x, y)
    ]


def lens_field(lens, x, y):
    return smooth_deflection(lens.to(x.device), x, y, terms=60, harmonics=90 if lens.elliptical_multipoles else 4)


def values(field):
    return np.array([component.detach().cpu().numpy().ravel() for component in field])


def convergence(field, x, y):
    xx, yy = (
        torch.autograd.grad(part.sum(), axis, retain_graph=True)[0] for part, axis in zip(field, (x, y), strict=True)
    )
    return ((xx + yy) / 2).cpu().numpy().ravel()


@given(slope=st.floats(1.3, 2.7), q=st.floats(0.25, 1), angle=st.floats(0, math.pi))
def test_power_law_and_shear_match_lenstronomy(device, slope, q, angle):
    lens = Lens.of(1.2, slope=slope, axis_ratio=q, position_angle=angle, x=0.1, y=-0.05, shear_1=0.04, shear_2=-0.03)
    e1, e2 = phi_q2_ellipticity(angle, q)
    epl = {"theta_E": 1.2, "gamma": slope, "e1": e1, "e2": e2, "center_x": 0.1, "center_y": -0.05}
    reference = LensModel(["EPL", "SHEAR"]).alpha(X, Y, [epl, {"gamma1": 0.04, "gamma2": -0.03}])
    ours = smooth_deflection(lens.to(device), *rays(device), power_law.series_length(q, 1e-10), 0)
    np.testing.assert_allclose(values(ours), reference, rtol=0, atol=1e-7)


@pytest.mark.parametrize("profile", PROFILES, ids=str)
def test_haloes_match_lenstronomy(device, profile):
    mass, radius, geometry = 3e9, 4.0, distances().geometry(0.4, 1.5)
    scale = radius / float(geometry.kpc_per_arcsec) / profile.radius_per_scale
    strength = mass / (math.pi * float(geometry.critical_density))
    nfw = {
        "Rs": scale,
        "alpha_Rs": strength
        / scale
        * (1 - math.log(2))
        / (math.log(3.1625815870646) - 2.1625815870646 / 3.1625815870646),
    }
    name, keys = {
        NFW: ("NFW", nfw),
        TruncatedNFW: ("TNFW", nfw | {"r_trunc": 3 * scale}),
        PseudoJaffe: ("PJAFFE", {"sigma0": strength / scale / 2 / 1e-4, "Ra": 1e-4, "Rs": scale}),
    }[type(profile)]
    haloes = AngularHaloes.of(Subhaloes.of(mass, 0.7, -0.3, radius, profile), distances().geometry(0.4, 1.5))
    ours = values(direct_deflection(haloes.to(device), *rays(device)))
    expected = LensModel([name]).alpha(X, Y, [keys | {"center_x": 0.7, "center_y": -0.3}])
    # lenstronomy's pseudo-Jaffe profile has a core that cannot be smaller than 1e-4 arcsec.
    np.testing.assert_allclose(ours, expected, rtol=0, atol=3e-5 if name == "PJAFFE" else 1e-6)


@pytest.mark.parametrize(("index", "order"), [(0, 1), (1, 3), (2, 4)])
@pytest.mark.parametrize("elliptical", [False, True])
def test_isothermal_multipoles_match_lenstronomy(device, index, order, elliptical):
    smooth = Lens.of(1.2, axis_ratio=0.6)
    lens = Lens.of(
        1.2,
        axis_ratio=0.6,
        multipole_amplitude=0.03 * np.eye(3)[index],
        multipole_angle=[0.4] * 3,
        elliptical_multipoles=elliptical,
    )
    ours = values(lens_field(lens, *rays(device))) - values(lens_field(smooth, *rays(device)))
    keys = {"m": order, "a_m": 0.03 * 1.2, "r_E": 1.2} | ({"phi_m": 0.4, "q": 0.6} if elliptical else {"phi_m": 0.4})
    difference = ours - LensModel(["MULTIPOLE_ELL" if elliptical else "MULTIPOLE"]).alpha(X, Y, [keys])
    # An odd order leaves a uniform deflection open to choice: it only moves the source.
    uniform = difference.mean(1, keepdims=True) if order == 1 or (elliptical and order == 3) else 0
    np.testing.assert_allclose(difference, uniform + 0 * difference, atol=1e-6)


@pytest.mark.parametrize("slope", [1.7, 2 - 1e-7, 2.0, 2.3])
@pytest.mark.parametrize("elliptical", [False, True])
def test_half_the_divergence_is_the_stated_convergence(device, slope, elliptical):
    amplitude, phase, q, angle = np.array([0.03, 0.02, 0.01]), np.array([0.3, 1.0, 2.0]), 0.6, 0.65
    lens = Lens.of(
        1.2,
        slope=slope,
        axis_ratio=q,
        position_angle=angle,
        multipole_amplitude=amplitude,
        multipole_angle=phase,
        elliptical_multipoles=elliptical,
    )
    own = (X + 1j * Y) * np.exp(-1j * angle)

    def profile(q):
        return (3 - slope) / 2 * (1.2 / np.sqrt(q * own.real**2 + own.imag**2 / q)) ** (slope - 1)

    flattening = q if elliptical else 1
    modulation = amplitude @ np.cos(np.c_[[1, 3, 4]] * (np.arctan2(own.imag, flattening * own.real) - phase[:, None]))
    x, y = rays(device)
    np.testing.assert_allclose(
        convergence(lens_field(lens, x, y), x, y), profile(q) + profile(flattening) * modulation, rtol=1e-6
    )


@pytest.mark.parametrize("elliptical", [False, True])
def test_the_field_turns_with_the_lens(device, elliptical):
    lens = Lens.of(
        1.0,
        axis_ratio=0.6,
        multipole_amplitude=[0.03] * 3,
        multipole_angle=[0.2] * 3,
        elliptical_multipoles=elliptical,
    )
    turn = np.exp(1j * math.radians(37))
    moved = (X + 1j * Y) * turn
    before = [1, 1j] @ values(lens_field(lens, *rays(device)))
    turned = replace(lens, position_angle=lens.position_angle + math.radians(37))
    np.testing.assert_allclose(
        [1, 1j] @ values(lens_field(turned, *rays(device, moved.real, moved.imag))), before * turn, atol=1e-10
    )


def test_a_round_isothermal_lens(device):
    np.testing.assert_allclose(
        values(lens_field(Lens.of(1.0), *rays(device, [0.6], [0.8]))).ravel(), [0.6, 0.8], atol=1e-10
    )


@pytest.mark.parametrize("q", [1.0, 1 - 1e-7, 0.6])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_values_and_gradients_are_finite_at_the_centre_of_a_lens(device, q, dtype):
    lens = (
        Lens.of(1.0, axis_ratio=q, multipole_amplitude=[0.03] * 3)
        .to(device, dtype)
        .map(lambda v: v.clone().requires_grad_())
    )
    x = torch.tensor([[[0.0, 1.0]]], dtype=dtype, device=device)
    total = sum(lens_field(lens, x, 0 * x)).sum()
    gradients = torch.autograd.grad(total, [v for v in vars(lens).values() if torch.is_tensor(v)])
    assert all(value.isfinite().all() for value in (total, *gradients))


@pytest.mark.parametrize("profile", PROFILES, ids=str)
def test_a_halo_is_finite_at_its_centre_and_at_its_scale_and_zero_mass_adds_nothing(device, profile):
    columns = [
        torch.tensor([[value]], dtype=torch.float64, device=device, requires_grad=True)
        for value in (0.0, 1.0, 0.0, 0.0)
    ]
    field = direct_deflection(AngularHaloes(*columns, profile), *rays(device, [0, 1, 2], [0, 0, 0]))
    assert not values(field).any()
    assert all(gradient.isfinite().all() for gradient in torch.autograd.grad(sum(field).sum(), columns))


def test_nfw_keeps_its_precision_in_float32(device):
    x = torch.tensor(
        [*np.geomspace(1e-6, 1e3, 401), *np.linspace(0.98, 1.02, 40), 1 - 1e-6, 1 + 1e-6], dtype=torch.float32
    )
    with mpmath.workdps(50):
        exact = [
            float(mpmath.re(mpmath.log(u / 2) + mpmath.acosh(1 / u) / mpmath.sqrt(1 - u * u)))
            for u in map(mpmath.mpf, x.tolist())
        ]
    np.testing.assert_allclose(nfw_mass(x.to(device)).cpu(), exact, rtol=2e-5)
    np.testing.assert_allclose(
        nfw_mass(torch.tensor([1, 1e-4], dtype=torch.float64)), [0.3068528, 4.70174e-8], rtol=1e-6
    )


@pytest.mark.parametrize("hubble", [70, 100])
@pytest.mark.parametrize("profile", PROFILES, ids=str)
def test_a_halo_holds_its_stated_mass(device, profile, hubble):
    """The convergence from our deflections is the line-of-sight integral of a density that holds `mass`."""
    mass, radius, cosmology = 1e9, 3.0, FlatLambdaCDM(hubble, 0.3)
    scale = radius / profile.radius_per_scale

    def uncut(r):
        return 1 / (r**2 * (r**2 + scale**2)) if profile == PseudoJaffe() else 1 / (r * (r + scale) ** 2)

    def density(r):
        return uncut(r) / (1 + (r / scale / getattr(profile, "truncation", np.inf)) ** 2)

    unit = mass / quad(lambda r: 4 * np.pi * r**2 * uncut(r), 0, np.inf if profile == PseudoJaffe() else radius)[0]
    lens = LensCosmo(0.4, 1.5, cosmology)
    angles, (x, y) = np.array([0.05, 0.3, 2.0]), rays(device, [0.05, 0.3, 2.0], [0, 0, 0])
    surface = [
        2 * unit * quad(lambda z, r=r: density(np.hypot(r, z)), 0, np.inf)[0]
        for r in 1e3 * lens.arcsec2phys_lens(angles)
    ]
    haloes = AngularHaloes.of(Subhaloes.of(mass, 0, 0, radius, profile), distances(cosmology).geometry(0.4, 1.5))
    ours = convergence(direct_deflection(haloes.to(device), x, y), x, y)
    np.testing.assert_allclose(ours, np.array(surface) / (lens.sigma_crit / 1e6), rtol=1e-3)


@pytest.mark.parametrize("hubble", [70, 100])
def test_the_host_mass_is_the_flux_of_the_deflection_through_its_circle(device, scene, hubble):
    cosmology, turn = FlatLambdaCDM(hubble, 0.3), np.exp(2j * np.pi * np.arange(256) / 256)
    lens = Lens.of(1.1, slope=2.2, axis_ratio=0.55)
    outward = (([1, 1j] @ values(lens_field(lens, *rays(device, 2.2 * turn.real, 2.2 * turn.imag)))) / turn).real.mean()
    ours = Scene(lens, scene.source, distances(cosmology).geometry(0.3, 1.2)).host_mass
    assert float(ours) == pytest.approx(
        np.pi * 2.2 * outward * LensCosmo(0.3, 1.2, cosmology).sigma_crit_angle, rel=1e-3
    )

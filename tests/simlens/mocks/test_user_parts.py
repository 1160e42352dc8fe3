import math
from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch
from scipy import stats

from detector.detect import detect
from simlens import Catalogue, InputError, Lens, MockGenerator, Renderer, Subhaloes
from simlens.commands import mock
from simlens.lensing.ray_tracing import Plan, perturb, trace_smooth
from simlens.mocks.result import Mocks
from simlens.mocks.settings import SkySettings


@dataclass
class Profile:
    formula: object
    radius_per_scale: float = 1.0
    mass_definition = "total mass"

    def projected_mass(self, x):
        return self.formula(x)


PLUMMER = Profile(lambda x: x**2 / (1 + x**2), math.sqrt(2))
STEEP = Profile(lambda x: (x / (1 + x)).sqrt())
BALL = Profile(lambda x: 1 - (1 - x**2).clamp(min=0) ** 1.5)


def cube_root(mass):
    return np.cbrt(mass / 1e8)


def cut_off(mass, half_mode_mass):
    return mass**-2.0 * (mass > 100 * half_mode_mass)


def test_a_profile_deflects_as_its_closed_form_says(device, scene, hst):
    """A Plummer sphere has α = θ_E² R / (R² + a²)."""
    shape = SkySettings(haloes={"profile": PLUMMER}).haloes.shape
    scene = replace(scene, lens=Lens.of(1), subhaloes=Subhaloes.of(1e9, 0.3, -0.2, 2.0, shape))
    core = 2.0 / math.sqrt(2) / float(scene.geometry.kpc_per_arcsec)
    for exact, dtype, tolerance in ((True, torch.float64, 1e-9), (False, torch.float32, 3e-3)):
        plan, there = Plan.of(scene, exact), scene.to(device, dtype)
        rays = torch.zeros_like(trace_smooth(there.lens, hst.grid, plan))
        x, y = hst.grid.axes(rays)
        expected = 1e9 / math.pi / float(scene.geometry.critical_density) * (x - 0.3)
        expected = expected / ((x - 0.3) ** 2 + (y[:, None] + 0.2) ** 2 + core**2)
        assert (perturb(rays, there, hst.grid, plan)[0, 0] + expected).abs().max() < tolerance * expected.max()


@pytest.mark.parametrize("profile", [PLUMMER, STEEP], ids=["cored", "steep"])
def test_the_fast_path_follows_a_cored_or_steep_profile(device, profile):
    population = {"signal_to_noise": (300, 300), "einstein_radius": (0.9, 1.0)}
    generator = MockGenerator(
        device=device, population=population, log_m_cutoff=7, size=56, haloes={"profile": profile}
    )
    scene = generator(1).scene
    exact = Renderer(generator.instrument, device, exact=True).image(scene)
    fast, without = (
        float(((generator.renderer.image(one) - exact) ** 2 / generator.instrument.variance(exact)).sum())
        for one in (scene, scene.with_subhaloes(None))
    )
    assert fast < 0.1
    assert without > 50


def test_a_profile_with_a_sharp_edge_needs_the_exact_path(scene, hst):
    with pytest.raises(InputError, match=r"too sharply near (1|0\.9\d*) scale radii"):
        MockGenerator(haloes={"profile": BALL})
    generator = MockGenerator(haloes={"profile": BALL}, exact=True, log_m_cutoff=8, instrument="euclid_vis")
    mocks = generator(1)
    assert mocks.observation.image.isfinite().all()
    with pytest.raises(InputError, match="too sharply"):
        mocks.renderer().image(mocks.scene)


@pytest.mark.parametrize("profile", ["nfw", "pseudo_jaffe"])
def test_a_relation_and_a_mass_function_decide_the_haloes(profile):
    parts = {"relation": cube_root, "mass_function": cut_off, "profile": profile, "concentration_factor": 2}
    parts |= {"scatter": 0, "warm_concentrations": False}
    generator = MockGenerator(device="cpu", instrument="euclid_vis", size=40, f_sub=0.1, log_m_hm=5.5, haloes=parts)
    scene = generator(6).scene
    mass, radius = (column[scene.subhaloes.mass > 0] for column in (scene.subhaloes.mass, scene.subhaloes.radius))
    # For dn/dm ∝ m⁻², the cold mass is ln(1e5) and the count above m is 1/m − 1/1e11.
    expected = 0.1 * float(scene.host_mass.sum()) * (10**-7.5 - 1e-11) / math.log(1e5)
    assert len(mass) == pytest.approx(expected, abs=3 * math.sqrt(expected))
    assert stats.kstest(mass / 10**7.5, stats.truncpareto(1, 10**3.5).cdf).pvalue > 0.001
    assert mass.min() > 0.98 * 10**7.5
    np.testing.assert_allclose(radius, np.cbrt(mass.numpy() / 1e8) / 2)


def test_a_catalogue_is_read_and_scored_without_the_parts_and_renders_again_with_them(tmp_path):
    parts = {"profile": PLUMMER, "relation": cube_root, "mass_function": cut_off}
    keys = {"haloes": parts | {"scatter": 0.1, "compensate": True}, "log_m_cutoff": 7, "device": "cpu"}
    path, generator = mock(n=2, out=tmp_path / "mock", **keys), MockGenerator(**keys)
    drawn, loaded = generator(2), Mocks.load(path)
    assert (loaded.table() == drawn.table()).all()
    assert loaded.origin.mass_definition == "total mass"
    assert "test-0-1" in detect(input=path, device="cpu", out=tmp_path / "detect").read_text()
    loaded[1].save(tmp_path / "copy.h5")
    with pytest.raises(InputError, match="your own Profile"):
        loaded.renderer("cpu").image(loaded.scene)

    again = Mocks.load(tmp_path / "copy.h5", profile=PLUMMER)
    torch.testing.assert_close(
        again.renderer("cpu").image(again.scene), generator.renderer.image(drawn.scene[1]), atol=1e-4, rtol=0
    )
    haloes = Catalogue(path).sky(SkySettings(haloes={"profile": PLUMMER}), SkySettings(), free=())["haloes"]
    assert (haloes.profile.part, haloes.relation.part, haloes.scatter) == (PLUMMER, None, 0.1)
    with pytest.raises(InputError, match="another profile"):
        Catalogue(path, profile=STEEP)
    with pytest.raises(InputError, match=r"haloes\.profile cannot be set"):
        Catalogue(path).sky(SkySettings(haloes={"profile": STEEP}), SkySettings(), free=())


@pytest.mark.parametrize(
    ("haloes", "cause"),
    [
        ({"profile": cube_root}, "projected_mass"),
        ({"profile": Profile(lambda x: -x)}, "finite and positive"),
        ({"profile": Profile(lambda x: x, 1e4)}, "radius_per_scale"),
        ({"relation": lambda mass: 1.0 * (mass > 1e8)}, "above zero"),
        ({"mass_function": cube_root}, "half-mode mass"),
    ],
)
def test_a_faulty_part_names_the_cause(haloes, cause):
    with pytest.raises(InputError, match=cause):
        MockGenerator(haloes=haloes)

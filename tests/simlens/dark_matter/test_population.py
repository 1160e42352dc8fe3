from dataclasses import replace

import numpy as np
import pytest
import torch
from astropy.cosmology import Planck15
from colossus.cosmology import cosmology
from colossus.halo.concentration import concentration
from colossus.lss.mass_function import massFunction
from hypothesis import given
from hypothesis import strategies as st

import simlens as sl
from simlens.dark_matter import galaxies
from simlens.dark_matter.concentration import m200_and_concentration, r_max
from simlens.dark_matter.field import field_tables
from simlens.dark_matter.population import populated
from simlens.dark_matter.sightlines import Sightlines
from simlens.lensing.halo_field import direct_deflection
from simlens.lensing.multi_plane import angular
from simlens.runtime.seeds import generators


def drawn(scene, count, z=(0.5, 2.0), seed=0, **keys):
    """`count` populations about a lens of Einstein radius 1″, which are never rendered."""
    model = sl.DarkMatter(**keys)
    scene = sl.Scene(sl.Lens.of(np.ones(count)), scene.source, sl.distances().geometry(*z))
    sightlines = Sightlines.of(scene, sl.distances(), model, 10 ** (0.4 * 25.93) * 0.64, 0.027)
    return populated(scene, generators([(seed, i) for i in range(count)]), sightlines, model, model.parameters(count))


@pytest.fixture
def planck():
    yield cosmology.setCosmology("planck15", persistence="")
    cosmology.setCurrent(None)


@pytest.mark.parametrize("z", [(0.2, 0.6), (0.5, 2.0)])
@pytest.mark.parametrize("log_m_hm", [None, 8.5])
def test_counts_are_colossus_integrated_along_the_line_of_sight(scene, planck, z, log_m_hm):
    count = 6000 if z[0] < 0.5 else 800
    haloes = drawn(scene, count, z, log_m_hm=log_m_hm, log_m_cutoff=7.9, f_sub=0).field_haloes
    mass, redshifts = np.geomspace(1e8, 1e9, 21), np.linspace(0.002, z[1] - 0.002, 150)
    warmth = 1 if log_m_hm is None else 1 / (1 + 1.95 * (10**log_m_hm / mass) ** 0.8)
    per_log = [massFunction(mass * planck.h, float(one), model="sheth99", q_out="dndlnM") for one in redshifts]
    density = np.trapezoid(per_log * np.array(warmth), np.log(mass)) * planck.h**3
    near, far, chi = (Planck15.comoving_distance(one).value for one in (*z, redshifts))
    bent = ((chi - near) * far / (chi * (far - near))).clip(min=0)
    volume = Planck15.differential_comoving_volume(redshifts).value * np.pi * ((2 - bent) / 206264.8) ** 2
    found = ((haloes.mass > 1e8) & (haloes.mass < 1e9)).sum((0, 2)) / count
    for planes, side in (found[:2], bent == 0), (found[2:], bent > 0):
        assert float(planes.sum()) == pytest.approx((density * volume)[side].sum() * np.diff(redshifts)[0], rel=0.05)


def test_concentrations_scatter_about_ludlows(scene, planck):
    haloes = drawn(scene, 60).field_haloes
    for plane, z in enumerate(haloes.planes.redshift[0].tolist()):
        mass, ours = (
            column[:, plane][haloes.mass[:, plane] > 0].numpy() for column in (haloes.mass, haloes.concentration)
        )
        dex = np.log10(ours / concentration(mass * planck.h, "200c", z, model="ludlow16"))
        assert abs(dex.mean()) < 4 * 0.15 / np.sqrt(len(dex))
        assert dex.std() == pytest.approx(0.15, rel=4 / np.sqrt(2 * len(dex)))


def test_the_tables_leave_the_users_cosmology_in_colossus(planck):
    field_tables(sl.distances("WMAP9"))
    assert cosmology.getCurrent() is planck


def test_warm_haloes_are_some_of_the_cold_ones_and_wider_by_their_m200(scene):
    cold, warm = drawn(scene, 1).field_haloes, drawn(scene, 1, log_m_hm=8.5).field_haloes
    mass, kept = warm.mass[warm.mass > 0], torch.isin(cold.mass, warm.mass[warm.mass > 0])
    assert 5 < len(mass) == kept.sum() < cold.count / 3
    ratio = warm.concentration[warm.mass > 0] / cold.concentration[kept]
    torch.testing.assert_close(ratio, (1 + 60 * 10**8.5 / mass) ** -0.17)

    own = drawn(scene, 30, log_m_hm=8.5, haloes={"scatter": 0}).subhaloes
    mass, radius = (column[own.mass > 0].numpy() for column in (own.mass, own.radius))
    m200 = m200_and_concentration(mass, r_max(mass), sl.distances().density_of_universe(0.5))[0]
    np.testing.assert_allclose(radius / r_max(mass), (1 + 60 * 10**8.5 / m200) ** 0.17)


def test_m200_of_subhaloes_is_colossuss(planck):
    from colossus.halo.profile_nfw import NFWProfile

    theirs = NFWProfile(M=4.6e9 * planck.h, c=21.0, z=0.5, mdef="200c")
    radius = 2.16258 * theirs.par["rs"]
    peak = np.array([theirs.enclosedMass(radius), radius]) / planck.h
    ours = m200_and_concentration(*peak, sl.distances().density_of_universe(0.5))
    np.testing.assert_allclose(ours, [4.6e9, 21], rtol=2e-3)


def test_subhaloes_follow_the_mass_function_with_their_scatter(scene):
    scenes = drawn(scene, 200, field_amplitude=0)
    own, expected = scenes.subhaloes, float(scenes.host_mass.sum()) * sl.MassFunction().above([6, 8])
    np.testing.assert_allclose([(own.mass > limit).sum() for limit in (1e6, 1e8)], expected, rtol=0.1)
    mass, radius = (column[own.mass > 0].numpy() for column in (own.mass, own.radius))
    assert np.log10(radius / r_max(mass)).std() == pytest.approx(0.15, rel=0.02)
    assert not scenes.field_haloes.count.any() and not scenes.field_haloes.sheet.any()


@pytest.mark.parametrize("keys", [{}, {"log_m_hm": 9}, {"name": "sidm", "collapsed_fraction": 0.6}])
def test_sheets_cancel_the_mean_deflection(scene, keys):
    count = 1000
    haloes = drawn(scene, count, f_sub=0, log_m_cutoff=8, field_amplitude=3, **keys).field_haloes
    ring = 0.5 * torch.exp(2j * torch.pi * torch.arange(4) / 4)[None].cdouble()
    pulls = [torch.complex(*direct_deflection(some, ring.real[None], ring.imag[None])) for some in angular(haloes)]
    convergence = (sum(pulls) / ring).real.mean((1, 2)).view(count, -1).sum(1)
    sheet = float((haloes.sheet / haloes.planes.critical_density)[0].sum())
    assert float(convergence.std()) / count**0.5 < 0.05 * -sheet
    assert float(convergence.mean()) == pytest.approx(-sheet, rel=0.1)


def test_a_share_of_all_haloes_collapses(scene):
    scenes = drawn(scene, 20, name="sidm", collapsed_fraction=0.3)
    for haloes in scenes.subhaloes, scenes.field_haloes:
        assert float(haloes.collapsed.sum() / haloes.count.sum()) == pytest.approx(0.3, abs=0.025)


def test_galaxies_have_mosters_masses_and_lie_in_their_haloes(scene):
    assert galaxies.stellar_mass(10**11.59) == pytest.approx(0.0351 * 10**11.59)
    scenes = drawn(scene, 1500, f_sub=0, log_m_cutoff=10.7, field_amplitude=5)
    haloes, light = scenes.field_haloes, scenes.halo_light
    mass, x = (column[:, 1][haloes.mass[:, 1] > 0] for column in (haloes.mass, haloes.x))
    shown = (light.plane == 1) & (light.flux > 0)
    assert torch.equal(light.x[shown], x) and len(x) > 50
    z = float(haloes.planes.redshift[0, 1])
    absolute = 4.65 - 2.5 * np.log10(galaxies.stellar_mass(mass.numpy()) / 2)
    apparent = absolute + Planck15.distmod(z).value - 2.5 * np.log10((1 + z) * (0.8 / 0.62 / (1 + z)) ** 2)
    dex = np.log10(light.flux[shown].numpy()) - 0.4 * (25.93 - apparent)
    assert abs(dex.mean()) < 0.07 and dex.std() == pytest.approx(0.2, abs=0.05)


@given(st.floats(0.02, 3), st.floats(0.01, 8), st.integers(1, 6), st.integers(1, 6))
def test_any_line_of_sight_has_ordered_planes(scene, z_lens, gap, front, behind):
    planes = {"planes": (front, behind)}
    haloes = drawn(scene, 2, (z_lens, z_lens + gap), log_m_cutoff=9, haloes=planes).field_haloes
    redshift, lever = haloes.planes.redshift[0], haloes.planes.lever[0]
    assert (redshift.diff() > 0).all() and (lever.diff() < 0).all()
    assert redshift[front - 1] < z_lens < redshift[front] and lever[front - 1] > 1 > lever[front] and lever[-1] > 0
    assert (haloes.sheet < 0).all() and (haloes.concentration > 0).all()


def test_a_model_refuses_what_it_lacks_and_labels_what_was_changed():
    for keys in {"dark_matter": "paper", "field_amplitude": 1}, {"collapsed_fraction": 0.5}, {"dark_matter": "hot"}:
        with pytest.raises(sl.InputError, match=r"dark_matter"):
            sl.MockGenerator(**keys)
    model = sl.DarkMatter("sidm", log_m_hm=8, haloes={"concentration_factor": 2})
    assert model.label == "sidm collapsed_fraction=0.2 concentration_factor=2.0"
    assert model.changed("paper") == sl.DarkMatter(name="paper", log_m_hm=8, haloes={"concentration_factor": 2})
    assert sl.MockGenerator(dark_matter=model, f_sub=0.02).dark_matter == replace(model, f_sub=0.02)

from dataclasses import replace

import numpy as np
import pytest
import torch

import simlens as sl
from benchmarks.multi_plane_peer import traced_image
from simlens.lensing.field_haloes import HaloLight


def misfit(image, reference, instrument):
    return float(((image.cpu() - reference) ** 2 / instrument.variance(reference)).sum())


@pytest.fixture(scope="module")
def camera(hst):
    return replace(hst, size=(72, 80))


def with_field(scene, mass, redshift, x, y):
    return replace(scene, field_haloes=sl.FieldHaloes.of(mass, 11, redshift, x, y, scene.geometry, sl.distances()))


@pytest.mark.parametrize(
    "redshift, x, y",
    [(0.15, 1.0, 0.4), (0.6, 0.45, 0.2), ([0.15, 0.6], [1.0, 0.45], [0.4, 0.2])],
    ids=["in front", "behind", "both"],
)
def test_heavy_haloes_give_lenstronomys_image(scene, camera, device, redshift, x, y):
    scene = with_field(scene.with_subhaloes(sl.Subhaloes.of(3e9, 1.05, 0.3)), 1e11, redshift, x, y)
    reference = traced_image(scene, camera)
    signal = misfit(sl.Renderer(camera, device).image(replace(scene, field_haloes=None)), reference, camera)
    assert signal > 500
    # The two codes' physical constants differ in the fourth digit.
    assert misfit(sl.Renderer(camera, device, exact=True).image(scene), reference, camera) < 1e-6 * signal
    assert misfit(sl.Renderer(camera, device).image(scene), reference, camera) < 0.1


def test_a_drawn_population_gives_lenstronomys_image(camera, device):
    population = {"signal_to_noise": (300, 300), "einstein_radius": (1, 1.1)}
    keys = {"log_m_cutoff": 7.7, "haloes": {"light": False}, "population": population}
    scene = sl.MockGenerator(device=device, instrument=camera, **keys)(1).scene
    assert scene.field_haloes.count > 40
    reference = traced_image(scene, camera)
    assert misfit(sl.Renderer(camera, device).image(scene), reference, camera) < 0.02


def test_collapsed_and_cored_haloes_take_the_fast_path(camera, device):
    keys = {"dark_matter": "sidm", "collapsed_fraction": 0.5, "log_m_cutoff": 8}
    scene = sl.MockGenerator(device=device, instrument=camera, **keys)(2).scene
    assert scene.field_haloes.collapsed.any() and scene.subhaloes.collapsed.any()
    reference, fast = sl.Renderer(camera, device, exact=True).image(scene).cpu(), sl.Renderer(camera, device)
    unfallen = replace(scene, field_haloes=replace(scene.field_haloes, collapsed=None))
    assert misfit(fast.image(scene), reference, camera) < min(1, 0.01 * misfit(fast.image(unfallen), reference, camera))


@pytest.mark.parametrize("plane, redshift", [(0, 0.1), (1, 0.6)])
def test_a_galaxy_is_magnified_only_behind_the_lens(scene, hst, device, plane, redshift):
    dark = replace(scene, lens=sl.Lens.of(1.0), source=replace(scene.source, flux=0 * scene.source.flux))
    dark, one = with_field(dark, 1.0, redshift, 0, 0), torch.ones(1, 1, dtype=torch.float64)
    lit = replace(dark, halo_light=HaloLight(2 * one, 0.05 * one, 1.2 * one, 0 * one, (plane * one).long()))
    bent = max(0, 1 - float(dark.field_haloes.planes.lever))
    # An isothermal sphere shows a point outside its ring once, magnified by 1 + θ_E / β.
    assert float(sl.Renderer(hst, device).image(lit).sum()) == pytest.approx(2 * (1 + bent / 1.2), rel=0.01)


def test_field_haloes_refuse_bad_values(scene):
    for mass, redshift in (-1, 0.2), (np.nan, 0.2), (1e9, 1.3), (1e9, 0):
        with pytest.raises(sl.InputError):
            with_field(scene, mass, redshift, 0, 0)


def test_a_strong_sheet_may_light_any_part_of_the_image(scene, hst, device):
    scene = with_field(replace(scene, lens=sl.Lens.of(0.8)), 1e7, 0.15, 0, 0)
    haloes = replace(scene.field_haloes, sheet=0.5 * scene.field_haloes.planes.critical_density)
    scene = replace(scene, field_haloes=haloes)
    fast, exact = (sl.Renderer(hst, device, exact=exact).image(scene).sum() for exact in (False, True))
    assert float(fast) == pytest.approx(float(exact), rel=0.01)

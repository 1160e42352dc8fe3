from dataclasses import fields, replace

import numpy as np
import pytest
import torch

from simlens import DarkMatter, InputError, MockDataset, MockGenerator, Mocks, Renderer, Simulator
from simlens.lensing.ray_tracing import lensed_light
from simlens.mocks.settings import MockSettings
from simlens.mocks.troubles import Troubles
from simlens.observing.cosmic_rays import struck_pixels
from simlens.observing.psf import convolve, distorted
from simlens.runtime.records import flattened
from simlens.runtime.seeds import Stream

REAL = MockSettings(conditions="real").troubles
ALWAYS = {"discs": 1, "satellites": 1, "shallow": 1, "cosmic_rays": 1, "neighbours": 0.2}


def drawn(count=2, **troubles):
    return MockGenerator(device="cpu", subhaloes="none", lens_light="present", size=96, troubles=troubles)(count)


@pytest.fixture(scope="module")
def plain():
    return drawn()


@pytest.fixture(scope="module")
def troubled():
    return MockGenerator(device="cpu", conditions="real", troubles=ALWAYS, size=96)(5)


@pytest.mark.parametrize("key", [field.name for field in fields(Troubles)])
def test_each_trouble_changes_the_image_but_not_the_power_law(key, plain):
    mocks = drawn(**{key: ALWAYS.get(key, getattr(REAL, key))})
    assert ((mocks.observation.image - plain.observation.image) / plain.observation.noise).abs().max() > 0.1
    for name in ("einstein_radius", "slope", "axis_ratio", "position_angle", "shear_1", "shear_2", "x", "y"):
        assert torch.equal(getattr(mocks.scene.lens, name), getattr(plain.scene.lens, name))
    assert not set(mocks.identities) & set(plain.identities)


def test_real_conditions_turn_everything_on_and_yield_to_single_keys():
    assert REAL.changed() == [field.name for field in fields(Troubles)]
    assert MockSettings(conditions="ideal") == MockSettings() and not Troubles().changed()
    keys = {"conditions": "real", "lens_light": "subtracted", "troubles": {"knots": 0}, "size": 32}
    for config in (
        MockSettings(dark_matter=DarkMatter(name="paper"), **keys),
        MockGenerator(MockSettings(seed=3), **keys).config,
        MockDataset(1, **keys).generator.config,
        Simulator(**keys).generator.config,
    ):
        assert (config.troubles, config.lens_light) == (replace(REAL, knots=0), "subtracted")
        assert config.systematics.noise_correlation > 0
    with pytest.raises(InputError, match="conditions=rael is not one of ideal, real"):
        MockGenerator(conditions="rael")
    assert not MockSettings(troubles={"psf_size": (0, 0.1)}).renderer().ideal


def test_a_troubled_mock_depends_on_neither_batch_nor_device(device, troubled):
    alone = MockGenerator(troubled.config, device=device)([3]).observation.to("cpu")
    assert ((alone.image - troubled.observation.image[3]) / alone.noise).abs().max() < 0.03


def test_a_catalogue_keeps_every_trouble_and_renders_it_again(troubled, tmp_path):
    troubled.save(tmp_path / "mocks.h5")
    again = Mocks.load(tmp_path / "mocks.h5")
    assert again.identities == troubled.identities
    assert all(all(again.table()[name]) for name in ("disc_share", "has_satellite", "has_cosmic_rays"))
    for part in ("lens", "source", "light", "neighbours", "flaws"):
        np.testing.assert_equal(*(flattened(getattr(mocks.scene, part)) for mocks in (again, troubled)))
    seeds = [MockGenerator(troubled.config).key(Stream.NOISE, i) for i in range(5)]
    observed = again.renderer("cpu").observe(again.scene, seeds)
    assert ((observed.image - troubled.observation.image) / observed.noise).abs().max() < 0.03


def test_troubles_outlast_new_noise_and_new_haloes(troubled):
    scene, renderer = troubled.scene.with_subhaloes(None), troubled.renderer("cpu")
    clean = renderer.observe(scene, None)
    pulls = (renderer.observe(scene, 77).image - clean.image) / clean.noise
    np.testing.assert_allclose(pulls.std((1, 2)), scene.flaws.noise_scatter, rtol=0.04)
    assert scene.lens.satellite is not None and scene.neighbours is not None


def test_the_fast_path_follows_the_exact_one(device):
    mocks = MockGenerator(device=device, conditions="real", troubles=ALWAYS, size=80, log_m_hm=9.5)(3)
    camera = mocks.config.camera()
    fast, exact = (Renderer(camera, device, exact=exact).image(mocks.scene) for exact in (False, True))
    assert ((fast - exact) / camera.variance(exact).sqrt()).abs().max() < 0.1


def test_troubles_never_read_from_the_device(troubled):
    renderer = Renderer(troubled.config.camera(), torch.device("meta"))
    assert renderer.observe_at(troubled.scene, 0, troubled.signal_to_noise)[0].image.shape == (5, 96, 96)


def test_arcs_have_their_drawn_signal_to_noise(troubled):
    found = troubled.renderer("cpu").signal_to_noise(troubled.scene.with_subhaloes(None))
    np.testing.assert_allclose(found, troubled.signal_to_noise, rtol=0.02)


def test_a_shallow_image_has_the_noise_of_a_fifth_of_the_exposure(hst):
    observation = drawn(shallow=1).observation
    torch.testing.assert_close(observation.noise**2, 5 * hst.variance(observation.image))


def test_sky_and_neighbours_stay_when_the_lens_galaxy_is_subtracted(hst):
    scene = drawn(sky_level=2, sky_slope=1, neighbours=0.2).scene
    renderer = Renderer(replace(hst, size=96), "cpu")
    extra = renderer.observe(scene, None).image - renderer.image(scene)
    axis, (level, across, up) = (torch.arange(96) - 47.5) * 0.05, scene.flaws.sky.mT[..., None, None]
    neighbours = convolve(scene.neighbours.image(renderer.grid), hst.kernel.double())
    assert neighbours.max() > 0.01
    torch.testing.assert_close(
        extra.double(), level + across * axis + up * axis[:, None] + neighbours, atol=1e-4, rtol=0
    )


def test_the_stated_psf_lacks_the_error(hst):
    mocks = drawn(1, psf_size=(0.2, 0.2))
    assert torch.equal(mocks.observation.psf[0], hst.kernel)
    wider = replace(mocks.config.camera(), psf=distorted(hst.kernel[None], torch.tensor([[0.2, 0, 0]]))[0].tolist())
    expected = Renderer(wider, "cpu").image(replace(mocks.scene, flaws=None))
    torch.testing.assert_close(mocks.renderer("cpu").image(mocks.scene), expected)


def test_knots_lie_on_their_galaxy():
    """At points drawn from a galaxy's light, the mean brightness is Σ stamp²."""
    source = drawn(60, knots=0.3).scene.source.to("cpu", torch.float64)
    places = torch.stack([source.x[:, None] + source.knots.x, source.y[:, None] + source.knots.y], 1)[..., None]
    brightness = lensed_light(source.stamp, source, places)[..., 0] / source.stamp.square().sum((1, 2))[:, None]
    assert float(brightness.mean()) == pytest.approx(1, abs=0.15)
    assert 0.25 < source.knots.share.sum(1).max() <= 0.3


def test_troubles_are_as_common_as_asked():
    generator = MockGenerator(conditions="real", device="cpu")
    index = list(range(1000))
    scene = generator._with_troubles(generator.draw_lenses(index)[0], index)
    has_disc, has_satellite = scene.light.components.flux[:, 1] > 0, scene.lens.satellite.einstein_radius > 0
    shares = [float(one.double().mean()) for one in (has_disc, has_satellite, scene.flaws.cosmic_ray_seed > 0)]
    assert shares == pytest.approx([REAL.discs, REAL.satellites, REAL.cosmic_rays], abs=0.04)
    assert torch.equal(scene.neighbours.flux[:, 0] > 0, has_satellite)
    assert float((scene.neighbours.flux[:, 1:] > 0).sum() / 1000) == pytest.approx(REAL.neighbours * 6.4**2, rel=0.1)
    assert scene.light.components.axis_ratio[has_disc, 1].min() < 0.15
    torch.testing.assert_close(scene.light.components.flux.sum(1), torch.ones(1000, dtype=torch.float64))
    largest = scene.lens.multipole_amplitude.amax(0).tolist()
    assert largest == pytest.approx([REAL.lopsidedness, *[generator.config.multipoles] * 2], rel=0.02)


def test_cosmic_rays_strike_about_one_per_cent_of_pixels():
    electrons = struck_pixels(1, 200, 300)
    assert 0.007 < (electrons > 40).mean() < 0.018 and electrons.min() == 0
    assert np.array_equal(electrons, struck_pixels(1, 200, 300))
    assert not np.array_equal(electrons, struck_pixels(2, 200, 300))


def test_troubles_change_no_halo(troubled):
    scene = MockGenerator(device="cpu", size=96)(5).scene
    for part in ("subhaloes", "field_haloes"):
        for name in ("mass", "x", "y"):
            assert torch.equal(*(getattr(getattr(one, part), name) for one in (scene, troubled.scene)))

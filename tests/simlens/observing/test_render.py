from dataclasses import replace

import numpy as np
import pytest
import torch
from lenstronomy.Data.imaging_data import ImageData
from lenstronomy.Data.psf import PSF
from lenstronomy.ImSim.image_model import ImageModel
from lenstronomy.LensModel.lens_model import LensModel
from lenstronomy.LightModel.light_model import LightModel
from lenstronomy.Util.param_util import phi_q2_ellipticity
from lenstronomy.Util.simulation_util import data_configure_simple

from simlens import Lens, LensLight, MockGenerator, Renderer, Source, Subhaloes
from simlens.lensing.halo_field import AngularHaloes
from simlens.lensing.ray_tracing import source_brightness
from simlens.observing.psf import distorted
from simlens.observing.render import Systematics
from simlens.profiles.haloes import NFW


def misfit(a, b, instrument):
    return float(((a - b) ** 2 / instrument.variance(b)).sum())


def test_a_whole_image_matches_lenstronomy(device, scene, hst):
    random = np.random.default_rng(1)
    scene = scene.with_subhaloes(Subhaloes.of(10 ** random.uniform(7, 10, 30), *random.uniform(-2, 2, (2, 30))))
    haloes = AngularHaloes.of(scene.subhaloes, scene.geometry)
    e1, e2 = phi_q2_ellipticity(0.5, 0.7)
    lenses = [
        {"theta_E": 1.1, "gamma": 2.08, "e1": e1, "e2": e2, "center_x": 0.02, "center_y": -0.03},
        {"gamma1": 0.03, "gamma2": -0.02},
    ]
    for strength, scale, x, y in torch.cat([haloes.strength, haloes.scale, haloes.x, haloes.y]).T.tolist():
        lenses.append(
            {
                "Rs": scale,
                "alpha_Rs": strength / scale * float(NFW().projected_mass(torch.ones(1))),
                "center_x": x,
                "center_y": y,
            }
        )
    step = float(scene.source.stamp_scale)
    stamp = source_brightness(scene.to("cpu", torch.float64).source, hst.grid)[0].numpy() / hst.grid.spacing**2
    model = ImageModel(
        ImageData(**data_configure_simple(128, 0.05, inverse=False)),
        PSF(psf_type="PIXEL", kernel_point_source=hst.kernel.double().numpy()),
        LensModel(["EPL", "SHEAR"] + ["NFW"] * 30),
        LightModel(["INTERPOL"]),
        kwargs_numerics={"supersampling_factor": 2, "convolution_type": "fft"},
    )
    reference = torch.tensor(
        model.image(lenses, [{"image": stamp, "scale": step, "center_x": 0.06, "center_y": -0.02}]),
        device=device,
    )
    assert Renderer(hst, device).signal_to_noise(scene) > 200
    assert misfit(Renderer(hst, device, exact=True).image(scene)[0], reference, hst) < 1e-3
    assert misfit(Renderer(hst, device).image(scene)[0], reference, hst) < 0.1


@pytest.mark.parametrize(
    "keys",
    [
        {"haloes": {"concentration_factor": 3}},
        {"haloes": {"relation": "moline2023", "scatter": 0.2, "compensate": True}, "multipoles": 0.03},
        {"haloes": {"profile": "truncated_nfw"}, "multipoles": 0.03, "multipole_shape": "elliptical"},
        {"haloes": {"profile": "pseudo_jaffe"}},
        {"instrument": "euclid_vis", "size": 40},
        {"subhaloes": "training", "training": {"share": 1}},
    ],
    ids=str,
)
def test_the_fast_path_matches_the_direct_sum(device, keys):
    """The image is smaller than the disc of haloes, so some lie outside it."""
    population = {"signal_to_noise": (300, 300), "einstein_radius": (0.9, 1.0)}
    generator = MockGenerator(device=device, population=population, log_m_cutoff=6.5, **{"size": (56, 61)} | keys)
    scene = generator(1).scene
    exact = Renderer(generator.instrument, device, exact=True).image(scene)
    assert misfit(generator.renderer.image(scene), exact, generator.instrument) < 0.1


def test_zero_masses_change_nothing(device, scene, hst):
    renderer = Renderer(hst, device)
    for count in (2, 20):
        assert torch.equal(
            renderer.image(scene.with_subhaloes(Subhaloes.of(np.zeros(count), 1, 0))), renderer.image(scene)
        )


def test_the_exact_path_is_differentiable(device, scene, hst):
    renderer = Renderer(replace(hst, size=12, pixel_scale=0.25), device, exact=True)

    def image(p):
        lens = Lens.of(
            p[0],
            slope=p[1],
            axis_ratio=p[2],
            position_angle=p[3],
            x=p[4],
            shear_1=p[5],
            multipole_amplitude=p[6:9],
            elliptical_multipoles=True,
        )
        return renderer.image(replace(scene, lens=lens, subhaloes=Subhaloes.of(1e10 * p[9], p[10], p[11], p[12])))

    point = torch.tensor(
        [1.1, 2.0, 0.8, 0.5, 0.02, 0.03, 0.01, 0.02, 0.0, 1.0, 0.7, -0.3, 5.0],
        dtype=torch.float64,
        requires_grad=True,
    )
    pattern = torch.rand(1, 12, 12, dtype=torch.float64, generator=torch.Generator().manual_seed(0)).to(device)
    assert torch.autograd.gradcheck(lambda p: (image(p) * pattern).sum(), point, eps=1e-7, atol=1e-6)


def test_rendering_never_reads_from_the_device(hst):
    """The meta device holds no values, so any synchronisation with the host would raise."""
    mocks = MockGenerator(device="cpu", multipoles=0.01, haloes={"compensate": True})(3)
    renderer = Renderer(hst, torch.device("meta"), systematics=Systematics(noise_correlation=0.2, psf_error=0.1))
    observation, factor = renderer.observe_at(mocks.scene, 0, mocks.signal_to_noise)
    assert (observation.image.shape, factor.shape) == ((3, 128, 128), (3,))


def test_unlensed_flux_is_kept_and_a_small_source_does_not_alias(device, scene, hst, library):
    shifts = np.linspace(0, 0.025, 6)
    source = Source.of(
        library, 5, half_light_radius=0.01, flux=3.0, x=1 + shifts, angle=40 * shifts, parity=[1, -1] * 3
    )
    image = Renderer(hst, device).image(replace(scene, lens=Lens.of(1e-6), source=source))
    np.testing.assert_allclose(image.sum((1, 2)).cpu(), 3.0, rtol=0.03)


def test_a_source_turns_anticlockwise_and_mirrors(device, scene, hst, library):
    source = Source.of(library, 5, half_light_radius=0.5, angle=[0, np.pi / 2, 0], parity=[1, 1, -1])
    plain, turned, mirrored = (
        Renderer(hst, device).image(replace(scene, lens=Lens.of(1e-8), source=source)).cpu().numpy()
    )
    np.testing.assert_allclose(turned, np.rot90(plain, -1), atol=1e-4 * plain.max())
    np.testing.assert_allclose(mirrored, plain[:, ::-1], atol=1e-4 * plain.max())


@pytest.mark.parametrize("keep", [False, True])
def test_lens_light_is_kept_or_subtracted_down_to_its_noise(device, scene, hst, keep):
    renderer = Renderer(hst, device, keep_lens_light=keep)
    lit = replace(scene, light=LensLight.of(2000, 1.0))[[0] * 20]
    noisy, clean = renderer.observe(lit), renderer.observe(lit, None)
    assert torch.allclose(clean.image, renderer.image(lit), atol=1e-5) != keep
    assert bool(noisy.has_lens_light.all()) == keep
    assert clean.noise[0, 63, 64] > 5 * clean.noise[0, 0, 0]
    pulls = (noisy.image - clean.image) / clean.noise
    assert float(pulls[:, 58:70, 58:70].std()) == pytest.approx(1, abs=0.05)
    assert float(pulls.std()) == pytest.approx(1, abs=0.01)


def test_the_noise_map_does_not_give_the_noiseless_image_away(device, scene, hst):
    observation = Renderer(hst, device).observe(scene)
    torch.testing.assert_close(observation.noise**2, hst.variance(observation.image))


def test_noise_in_its_units(device, scene, hst):
    camera = replace(hst, exposure=100, read_noise=5, sky=None)
    assert float(camera.variance(torch.tensor(2.0, device=device)).sqrt()) == pytest.approx(0.15)
    assert 0.005 < hst.background_variance**0.5 < 0.008
    stamp = scene.source.stamp.clone()
    stamp[0, 48, 48] = -0.01
    assert (
        Renderer(camera, device)
        .observe(replace(scene, source=replace(scene.source, stamp=stamp)))
        .image.isfinite()
        .all()
    )


def test_correlated_noise(device, scene, hst):
    renderer = Renderer(hst, device, systematics=Systematics(noise_correlation=0.3))
    clean = renderer.observe(scene, None)
    pulls = (renderer.observe(scene[[0] * 10]).image - clean.image) / clean.noise
    assert float(pulls.std()) == pytest.approx(1, abs=0.015)
    assert float((pulls[..., 1:] * pulls[..., :-1]).mean()) == pytest.approx(0.3, abs=0.015)
    assert float((pulls[:, 1:] * pulls[:, :-1]).mean()) == pytest.approx(0.3, abs=0.015)


def test_psf_variation_is_stated_and_psf_error_is_not(device, scene, hst):
    plain, varied, wrong = (
        Renderer(hst, device, systematics=Systematics(**keys)).observe(scene[[0, 0]])
        for keys in ({}, {"psf_variation": 0.2}, {"psf_error": 0.2})
    )
    assert not torch.allclose(varied.psf[0], varied.psf[1], atol=1e-3)
    assert torch.equal(wrong.psf, plain.psf)
    assert (wrong.image - plain.image).abs().max() > 1e-3
    broader = distorted(plain.psf[:1], torch.tensor([[0.1, 0, 0]], device=device))
    assert float(broader.max() / plain.psf.max()) == pytest.approx(1 / 1.1**2, abs=0.03)


def test_total_signal_to_noise_is_the_best_over_the_brightest_pixels(device):
    generator = MockGenerator(device=device, subhaloes="none")
    mocks = generator(8)
    arcs = generator.renderer.image(mocks.scene).flatten(1)
    variance = generator.renderer.observe(mocks.scene, None).noise.flatten(1) ** 2
    order = (arcs / variance.sqrt()).argsort(descending=True)
    best = (arcs.gather(1, order).cumsum(1) / variance.gather(1, order).cumsum(1).sqrt()).amax(1)
    np.testing.assert_allclose(best.cpu(), mocks.signal_to_noise, rtol=0.01)

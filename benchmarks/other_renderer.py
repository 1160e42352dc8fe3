"""A model on images that simlens did not make, so that it cannot have learned our renderer or our galaxies.

lenstronomy renders the default population at z_l = 0.3 and z_s = 1.2, with 3×3 rays a pixel and true Poisson noise.
Each source is a Sérsic disc with a bulge and up to six knots. Multipoles are lenstronomy's isothermal ones, of orders
3 and 4. The same lenses with a 1e10 M☉ subhalo on the ring are also rendered by simlens, with its own galaxies.
"""

import argparse
from dataclasses import replace

import numpy as np
import torch
from lenstronomy.Data.imaging_data import ImageData
from lenstronomy.Data.psf import PSF
from lenstronomy.ImSim.image_model import ImageModel
from lenstronomy.LensModel.lens_model import LensModel
from lenstronomy.LightModel.light_model import LightModel
from lenstronomy.Util.param_util import phi_q2_ellipticity
from lenstronomy.Util.simulation_util import data_configure_simple
from records import record

from detector.neural.detector import NeuralDetector
from simlens import MockGenerator, Subhaloes
from simlens.lensing.halo_field import AngularHaloes
from simlens.observing.signal_to_noise import flux_factor
from simlens.profiles.haloes import NFW

KNOTS = 6


def on_the_ring(scene, mass):
    angle, lens = torch.arange(len(scene)) * 2.4, scene.lens
    x, y = lens.x + lens.einstein_radius * angle.cos(), lens.y + lens.einstein_radius * angle.sin()
    return scene.with_subhaloes(Subhaloes.of(mass, x[:, None], y[:, None]))


def mass_components(scene):
    lens = {name: value[0].tolist() for name, value in vars(scene.lens).items() if torch.is_tensor(value)}
    radius, centre = lens["einstein_radius"], {"center_x": lens["x"], "center_y": lens["y"]}
    e1, e2 = phi_q2_ellipticity(lens["position_angle"], lens["axis_ratio"])
    components = [
        ("EPL", {"theta_E": radius, "gamma": lens["slope"], "e1": e1, "e2": e2, **centre}),
        ("SHEAR", {"gamma1": lens["shear_1"], "gamma2": lens["shear_2"]}),
    ]
    for order, amplitude, angle in zip(
        (3, 4), lens["multipole_amplitude"][1:], lens["multipole_angle"][1:], strict=True
    ):
        if amplitude:
            components.append(("MULTIPOLE", {"m": order, "a_m": amplitude * radius, "phi_m": angle, **centre}))
    if scene.subhaloes is not None:
        halo = AngularHaloes.of(scene.subhaloes, scene.geometry)
        pull = float(halo.strength / halo.scale * NFW().projected_mass(torch.ones(1)))
        place = {"center_x": float(halo.x), "center_y": float(halo.y)}
        components.append(("NFW", {"Rs": float(halo.scale), "alpha_Rs": pull, **place}))
    return components


def light_components(source, random):
    radius, x, y = float(source.half_light_radius), float(source.x), float(source.y)
    e1, e2 = phi_q2_ellipticity(random.uniform(0, np.pi), random.uniform(0.4, 1))
    shape = {"e1": e1, "e2": e2, "center_x": x, "center_y": y}
    components = [
        ("SERSIC_ELLIPSE", {"amp": 1, "R_sersic": radius, "n_sersic": random.uniform(0.7, 1.5), **shape}),
        ("SERSIC_ELLIPSE", {"amp": random.uniform(0, 2), "R_sersic": radius / 3, "n_sersic": 2, **shape}),
    ]
    for across, up in random.normal(0, 0.7 * radius, (random.integers(KNOTS + 1), 2)):
        knot = {"sigma": max(0.02, radius * random.uniform(0.1, 0.3)), "center_x": x + across, "center_y": y + up}
        components.append(("GAUSSIAN", {"amp": random.uniform(0, 1) * radius**2, **knot}))
    return components


def observed(mocks, instrument, seed):
    """`mocks.observation`, with lenstronomy's images at the same S/N and no lens galaxy."""
    random, side, images = np.random.default_rng(seed), instrument.grid.width, []
    grid = ImageData(**data_configure_simple(side, instrument.pixel_scale, inverse=False))
    psf = PSF(psf_type="PIXEL", kernel_point_source=instrument.kernel.double().numpy())
    for scene in mocks.scene.split(1):
        mass, mass_keys = zip(*mass_components(scene), strict=True)
        light, light_keys = zip(*light_components(scene.source, random), strict=True)
        model = ImageModel(
            grid, psf, LensModel(list(mass)), LightModel(list(light)), kwargs_numerics={"supersampling_factor": 3}
        )
        images.append(model.image(list(mass_keys), list(light_keys)))
    arcs, sky = torch.tensor(np.array(images)).clamp(min=0), instrument.background_variance
    arcs *= flux_factor(arcs, torch.full_like(arcs, sky), instrument.exposure, mocks.signal_to_noise)[:, None, None]
    image = random.poisson(arcs * instrument.exposure) / instrument.exposure + random.normal(0, sky**0.5, arcs.shape)
    image = torch.from_numpy(image).float()
    return replace(mocks.observation.to("cpu"), image=image, noise=instrument.variance(image).sqrt())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--smooth", type=int, default=500)
    parser.add_argument("--clumpy", type=int, default=100)
    options = parser.parse_args()
    detector = NeuralDetector(options.model, conditions="ideal")
    generator = MockGenerator(
        seed=101,
        subhaloes="none",
        lens_light="none",
        instrument=detector.model.config["instrument"],
        multipoles=detector.model.fit.multipoles,
        population={"z_lens": (0.3, 0.3), "z_source": (1.2, 1.2)},
    )
    smooth, clumpy = generator(options.smooth), generator(range(options.smooth, options.smooth + options.clumpy))
    clumpy = replace(clumpy, scene=on_the_ring(clumpy.scene, 1e10))
    quiet, found = (
        detector(observed(mocks, generator.instrument, seed)) for seed, mocks in enumerate((smooth, clumpy))
    )
    record(
        "other_renderer",
        {"model": options.model},
        {
            "smooth": options.smooth,
            "false_positives": int(quiet.detected.sum()),
            "without_score": int(np.isnan(quiet.score).sum()),
            "clumpy": options.clumpy,
            "found": int(found.detected.sum()),
            "found_with_our_renderer": int(detector(generator.renderer.observe(clumpy.scene)).detected.sum()),
            "fingerprint": detector.fingerprint,
        },
    )

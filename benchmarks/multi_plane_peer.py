"""A scene with field haloes, as lenstronomy's multi-plane tracer takes it. The tests use this too.

lenstronomy turns each field halo's M200 and concentration into angles itself, and has its own distances.
"""

import warnings

import numpy as np
import torch
from astropy.cosmology import Planck15
from astropy.utils.exceptions import AstropyDeprecationWarning
from lenstronomy.Cosmo.lens_cosmo import LensCosmo
from lenstronomy.LensModel.lens_model import LensModel
from lenstronomy.Util.param_util import phi_q2_ellipticity

from simlens.lensing import ray_tracing
from simlens.lensing.halo_field import AngularHaloes
from simlens.observing.psf import convolve

warnings.filterwarnings("ignore", category=AstropyDeprecationWarning, module="lenstronomy")


def deflectors(scene):
    """(profile, redshift, keywords) of everything in a scene of one lens without multipoles."""
    lens = {name: float(value) for name, value in vars(scene.lens).items() if np.shape(value) == (1,)}
    z_lens, z_source, haloes = float(scene.geometry.z_lens), float(scene.geometry.z_source), scene.field_haloes
    e1, e2 = phi_q2_ellipticity(lens["position_angle"], lens["axis_ratio"])
    power_law = {"theta_E": lens["einstein_radius"], "gamma": lens["slope"], "e1": e1, "e2": e2}
    yield "EPL", z_lens, power_law | {"center_x": lens["x"], "center_y": lens["y"]}
    yield "SHEAR", z_lens, {"gamma1": lens["shear_1"], "gamma2": lens["shear_2"]}
    if scene.subhaloes is not None:
        own = AngularHaloes.of(scene.subhaloes, scene.geometry)
        alpha = own.strength / own.scale * own.profile.projected_mass(torch.ones(1, dtype=torch.float64))
        for values in torch.stack([own.scale, alpha, own.x, own.y], 2)[alpha > 0].tolist():
            yield "NFW", z_lens, dict(zip(("Rs", "alpha_Rs", "center_x", "center_y"), values, strict=True))
    for plane, z in enumerate(haloes.planes.redshift[0].tolist()):
        cosmos = LensCosmo(z, z_source, Planck15)
        kappa = float(haloes.sheet[0, plane]) / cosmos.sigma_crit_angle
        yield "CONVERGENCE", z, {"kappa": kappa, "ra_0": lens["x"], "dec_0": lens["y"]}
        columns = torch.stack([haloes.mass, haloes.concentration, haloes.x, haloes.y], 3)[0, plane]
        for mass, concentration, x, y in columns[columns[:, 0] > 0].tolist():
            scale, alpha = cosmos.nfw_physical2angle(mass, concentration)
            cut = haloes.profile.truncation * scale
            yield "TNFW", z, {"Rs": scale, "alpha_Rs": alpha, "r_trunc": cut, "center_x": x, "center_y": y}


def tracer(scene, model=LensModel):
    """A function from the x and y of rays to where they meet the source."""
    profiles, redshifts, keywords = map(list, zip(*deflectors(scene), strict=True))
    z_source = float(scene.geometry.z_source)
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # That a cosmology was given.
        traced = model(profiles, z_source=z_source, lens_redshift_list=redshifts, cosmo=Planck15, multi_plane=True)
    return lambda x, y: traced.ray_shooting(x, y, keywords)


def traced_image(scene, instrument):
    """[1, H, W] noiseless, from lenstronomy's rays and our own source and PSF."""
    grid, source = instrument.grid, scene.source.to("cpu", torch.float64)
    x, y = np.meshgrid(*(axis.numpy() for axis in grid.axes(source.x)))
    rays = torch.tensor(np.array(tracer(scene)(x.ravel(), y.ravel()))).view(1, 2, *x.shape)
    light = ray_tracing.lensed_light(ray_tracing.source_brightness(source, grid), source, rays)
    return convolve(grid.pixelate(light), instrument.kernel.double())

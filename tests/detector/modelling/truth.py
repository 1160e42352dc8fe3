"""A lens whose model is known, so that what is made of a fit can be tested without fitting."""

from dataclasses import replace

import numpy as np
import torch
from scipy import ndimage, signal

import simlens as sl
from detector.fit import ripples
from detector.fit.result import BandFit, LensFit, MassFit

MASS = MassFit(
    *(1.1, 2.08, 0.7, 0.5, 0.03, -0.02, 0.12, -0.08),
    covariance=np.diag(np.arange(1, 9) / 100) ** 2 + 1e-6 * (1 - np.eye(8)),
    multipole_amplitude=np.array([0.02, 0.03, 0.04]),
    multipole_angle=np.array([0.3, 1.0, -0.4]),
    ripples=np.random.default_rng(0).normal(0, 0.03, ripples.COUNT),
    companions=np.array([[0.08, 1.5, 0.9]]),
)
SOURCE_FLUX, SOURCE_SIGMA, GALAXY_FLUX, NOISE = 10.0, 0.1, 200.0, 0.01
SOURCE_CENTRE, SOURCE_SCALE, SOURCE_SIDE = np.array([0.05, -0.1]), 0.025, 48
PSF = np.outer([0.02, 0.2, 0.55, 0.2, 0.03], [0.04, 0.2, 0.5, 0.24, 0.02])


def band_fit(shape=(90, 100), pixel_scale=0.05, angle=0.0, mass=MASS):
    """An image about the middle of the lens's frame, whose axes are turned by `angle` from the frame's."""
    turn = pixel_scale * np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
    to_frame = np.column_stack([turn, -turn @ (np.array(shape[::-1]) - 1) / 2])
    rows, columns = (np.indices(3 * np.array(shape)) - 1) / 3
    rays = np.tensordot(to_frame, [columns, rows, np.ones_like(rows)], 1)
    axis = (np.arange(SOURCE_SIDE) - (SOURCE_SIDE - 1) / 2) * SOURCE_SCALE
    source = np.exp(-((axis - 0.08) ** 2 + (axis[:, None] + 0.03) ** 2) / (2 * SOURCE_SIGMA**2))
    source *= SOURCE_FLUX / source.sum()
    landing = (rays - mass.deflection(*rays) - SOURCE_CENTRE[:, None, None]) / SOURCE_SCALE + (SOURCE_SIDE - 1) / 2
    lensed = ndimage.map_coordinates(source, landing[::-1], order=1) * (pixel_scale / SOURCE_SCALE) ** 2
    galaxy = np.exp(-np.hypot(rays[0] - mass.x, rays[1] - mass.y) / 0.3)
    arcs, galaxy = (
        signal.fftconvolve(light.reshape(shape[0], 3, shape[1], 3).mean((1, 3)), PSF, "same")
        for light in (lensed, 9 * GALAXY_FLUX * galaxy / galaxy.sum())
    )
    sky, mask = np.full(shape, 0.003), np.zeros(shape, bool)
    mask[10:14, 20:27] = True
    image = arcs + galaxy + sky + np.random.default_rng(1).normal(0, NOISE, shape)
    values = image, np.full(shape, NOISE), PSF, mask, pixel_scale, 0.3, 1.2, True
    observation = sl.Observation(*(torch.tensor(np.array([one])) for one in values)).to("cpu", torch.float32)
    return BandFit(
        observation=observation,
        corner=np.zeros(2, int),
        to_frame=to_frame,
        offset=np.zeros(2),
        galaxy=galaxy,
        foreground=sky,
        arcs=arcs,
        source=source,
        source_centre=SOURCE_CENTRE,
        source_pixel_scale=SOURCE_SCALE,
        supersampling=3,
        magnification=arcs.sum() / SOURCE_FLUX,
        galaxy_flux=GALAXY_FLUX,
        galaxy_radius=0.5,
        chi_squared_per_cell=1.02,
        noise_correlation=0.0,
    )


def lens_fit(*bands, mass=MASS):
    return LensFit("ok", mass, bands, 2.5, 2.25, "ripples")


def true_fit(images, config):
    """Stands in for the modeller: the lens is put in the middle of each image, whose edge is left out of the window."""
    bands = []
    for observation, _ in images:
        height, width = observation.image.shape[1:]
        window = observation.cropped(max(height, width) - 8)
        band = band_fit(tuple(window.image.shape[1:]), float(observation.pixel_scale))
        corner = (np.array([width, height]) - window.image.shape[:0:-1]) // 2
        bands.append(replace(band, observation=window, corner=corner))
    return lens_fit(*bands)

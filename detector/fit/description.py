"""From a `Model` to the plain numbers and pictures of `detector.fit.result`."""

from dataclasses import replace

import numpy as np
import torch
from scipy import ndimage

from detector.fit import freedoms, light_errors, macro, status
from detector.fit.halo_scan import null_test
from detector.fit.mass import MULTIPOLES, RIPPLES, Companion
from detector.fit.model import Model
from detector.fit.photometry import galaxy_photometry
from detector.fit.result import MEASURED, BandFit, LensFit, MassFit
from detector.fit.settings import ModelSettings
from detector.fit.uncertainty import covariance_of
from simlens.lensing.scene import Lens

_STAMP = 320
"""The most pixels on a side of a source's picture."""
_SHOWN = 0.15
"""Fainter light than this, in units of the sky noise, counts as no part of the source's flux."""


def described(model: Model, verdict: str, config: ModelSettings) -> LensFit:
    found = null_test(model)[1]
    widths, least = freedoms.widths_of(model), freedoms.least_widths(config.multipoles)
    names = [name for name, is_free in zip(freedoms.NAMES, widths > 1.01 * least, strict=True) if is_free]
    names += ["psf"] * any(view.band.has_own_psf for view in model.views)
    names += ["tolerance"] * any(view.tolerance for view in model.views)
    bands = tuple(band_fit(model, band) for band in range(len(model.views)))
    return LensFit(verdict, mass_fit(model, config), bands, float(found.max()), float(-found.min()), " ".join(names))


def origin_of(model: Model) -> np.ndarray:
    """x and y of the fit's frame in the lens's, in arcsec."""
    return model.views[0].band.origin * model.pixel_scale


def mass_fit(model: Model, config: ModelSettings) -> MassFit:
    scale, origin, vector = model.pixel_scale, origin_of(model), model.parameters.cpu().double()

    def measured(lens: Lens) -> np.ndarray:
        values = torch.stack([getattr(lens, name) for name in MEASURED], 1).numpy() * [
            scale,
            1,
            1,
            1,
            1,
            1,
            scale,
            scale,
        ]
        return values + np.pad(origin, (6, 0))

    lens, nudge = macro.with_multipoles(vector[:, : MULTIPOLES.stop]), 1e-7
    values, changes = measured(lens)[0], measured(macro.as_lens(vector[:, macro.MAIN] + nudge * torch.eye(macro.COUNT)))
    slopes = ((changes - values + np.pi / 2) % np.pi - np.pi / 2) / nudge  # An angle may wrap around.
    clumps = [part[0].numpy() for kind, part in model.mass.each_clump(vector) if isinstance(kind, Companion)]
    return MassFit(
        **dict(zip(MEASURED, values.tolist(), strict=True)),
        covariance=slopes.T @ covariance_of(model, config) @ slopes,
        multipole_amplitude=lens.multipole_amplitude[0].numpy(),
        multipole_angle=lens.multipole_angle[0].numpy(),
        ripples=vector[0, RIPPLES].numpy(),
        companions=np.reshape(clumps, (-1, 3)) * scale + np.pad(origin, (1, 0)),
    )


def band_fit(model: Model, number: int, stamp_size: int | None = None) -> BandFit:
    """The source's picture has as many pixels as it needs, or `stamp_size` on a side."""
    view, scale = model.views[number], model.pixel_scale
    band, observation = view.band, view.band.observation.to("cpu")
    stamp, centre, spacing = _stamp(model, number, stamp_size)
    near = abs(view.grid - model.centre) < 3.5 * model.radius
    places = (
        model.landing(number, view.grid[near], view.supersampling)[0].cpu().numpy() - centre[:, None, None]
    ) / spacing
    picture, lit = np.zeros_like(band.image), np.zeros_like(band.image)
    shown = stamp * _shown(stamp, view.pixel / spacing)
    for lensed, source in ((picture, stamp), (lit, shown)):
        lensed[near] = ndimage.map_coordinates(source, places[::-1] + (len(stamp) - 1) / 2, order=1).mean(0)

    # The fit's corrections to the foreground are known only where it has cells, and fade beyond them.
    pixels, reach = (
        view.from_frame(view.grid[near]),
        ndimage.gaussian_filter(model.fitted(number).astype(np.float32), 3),
    )
    errors = light_errors.foreground_errors(band, pixels.real, pixels.imag, model.radius / view.pixel)
    amplitudes, galaxy = model.light_changes(number), band.foreground.galaxy.copy()
    sky = band.foreground.sky + band.foreground.neighbours
    for total, part in ((sky, light_errors.SKY), (galaxy, light_errors.GALAXY)):
        total[near] += amplitudes[part] @ errors[part] * (2 * reach[near]).clip(max=1)

    *shift, angle = model.parameters[0, model.mass.band_offset(number)].tolist() if number else (0, 0, 0)
    offset, pivot = np.array(shift) * scale, model.mass.mean[0, macro.CENTRE].cpu().numpy() * scale
    turn = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
    to_frame = turn @ view.matrix * scale
    to_frame[:, 2] += origin_of(model) + offset + pivot - turn @ pivot
    to_frame[:, 2] -= to_frame[:, :2] @ (np.array(picture.shape[::-1]) - 1) / 2
    flux, radius = (
        galaxy_photometry(band.foreground, band.pixel_scale) if observation.has_lens_light else (np.nan, np.nan)
    )
    sigma = np.where(band.stated > 0, band.unit / np.sqrt(band.stated + 1e-20), observation.noise[0].numpy())
    area = (spacing / view.pixel) ** 2
    return BandFit(
        observation=replace(
            observation,
            noise=torch.tensor(sigma * band.noise.scatter)[None],
            psf=torch.tensor(band.psf)[None],
            mask=torch.from_numpy(band.mask)[None],
        ),
        corner=band.corner,
        to_frame=to_frame,
        offset=offset,
        galaxy=galaxy * band.unit,
        foreground=sky * band.unit,
        arcs=band.blur(picture) * band.unit,
        source=stamp * band.unit * area,
        source_centre=centre * scale + origin_of(model),
        source_pixel_scale=spacing * scale,
        supersampling=view.supersampling,
        magnification=float(lit.sum() / (shown.sum() * area)) if shown.sum() > 0 else np.nan,
        galaxy_flux=flux * band.unit,
        galaxy_radius=radius,
        chi_squared_per_cell=status.misfit(model, number),
        noise_correlation=band.noise.correlation,
    )


def _stamp(model: Model, band: int, size: int | None) -> tuple[np.ndarray, np.ndarray, float]:
    """The source's brightness on a square grid, x and y of the grid's middle, and its spacing."""
    view, cells = model.views[band], model.solution.layers[band].cells
    traced = model.landing(band, torch.complex(cells.x[0], cells.y[0]).cpu().numpy())[0, :, 0]
    landing, light = traced.cpu().numpy(), model.brightness(band, traced).abs().cpu().numpy()
    lit = landing[:, light >= min(_SHOWN, light.max())]
    centre, side = (lit.min(1) + lit.max(1)) / 2, float(np.ptp(lit, axis=1).max()) + 12 * view.pixel
    size = size or min(_STAMP, int(side * 2.5 * view.supersampling / view.pixel))
    axis = (np.arange(size) - (size - 1) / 2) * side / size
    points = centre[:, None] + np.stack(np.meshgrid(axis, axis)).reshape(2, -1)
    stamp = model.brightness(band, view.tensor(points)).cpu().numpy().reshape(size, size)
    # Where no ray lands, the source is unknown.
    bins = max(2, int(side / float(cells.side.max())))
    rays = np.histogram2d(landing[1] - centre[1], landing[0] - centre[0], bins, [(-side / 2, side / 2)] * 2)[0]
    known = ndimage.zoom(
        ndimage.binary_dilation(rays > 0, np.ones((3, 3))).astype(np.float32),
        size / bins,
        order=1,
        grid_mode=True,
        mode="nearest",
    )
    taper = ((side / 2 - abs(axis)) / (3 * view.pixel)).clip(0, 1)
    return (stamp * known * np.outer(taper, taper)).astype(np.float32), centre, side / size


def _shown(stamp: np.ndarray, pixel: float) -> np.ndarray:
    """Where the source stands clear of the foreground's errors. An image's `pixel` is so many of its own."""
    smooth = ndimage.uniform_filter(stamp, 1 + 2 * round(pixel))
    return smooth > min(_SHOWN, 0.1 * smooth.max())

"""What the network reads: maps and statistics of what a smooth lens cannot explain."""

from dataclasses import dataclass

import torch
from torch import Tensor

from detector.fit import macro
from detector.fit.guess import LensFinder
from detector.fit.matched_filter import HALF_WIDTH, SIZE, SPACING, Frame, matched_filter
from detector.fit.pixels import Pixels
from detector.fit.smooth import FitSettings, Restart, fit_smooth
from simlens.batch import Batch
from simlens.observation import Observation
from simlens.parallel import map_chunks

SCALES = (0.07, 0.25, 0.8)
"""The templates' scale radii, in Einstein radii."""
MAPS, STATISTICS = 9, 22
_CHUNK = {"cpu": 6, "cuda": 256}


@dataclass(frozen=True)
class Features(Batch):
    """Of B images. Maps are centred on the fitted lens and scaled by its Einstein radius."""

    maps: Tensor
    """[B, MAPS, SIZE, SIZE]: significance and log reach for each template, residual, its excess, model."""
    statistics: Tensor
    """[B, STATISTICS], none of which changes when the image is mirrored."""
    parameters: Tensor
    """[B, K] the smooth lens."""
    expected_centre: Tensor
    """[B, 2] where the fit was told to look."""
    peak: Tensor
    """[B, 2] x and y of the most significant template, in pixels from the middle of the image."""
    signal_to_noise: Tensor
    """[B] total, of the model."""
    noise_correlation: Tensor
    misfit: Tensor
    """[B] (χ² − cells) / sqrt(2 cells)."""
    source_radius: Tensor
    """[B] rms, in Einstein radii."""
    unexplained: Tensor
    """[B] the share of the data's squared significance that the model leaves, beyond noise."""
    central_light: Tensor
    """[B] by how many σ the lens's centre is over 1.5 times as bright as its Einstein ring."""
    failed: Tensor
    """[B] true where the fit broke down, and the rest means nothing."""

    @property
    def significance(self) -> Tensor:
        """[B, len(SCALES), SIZE, SIZE] in σ."""
        return 3 * (self.maps[:, : len(SCALES)] / 1.5).sinh()

    @property
    def log_reach(self) -> Tensor:
        """[B, len(SCALES), SIZE, SIZE], as `matched_filter` defines the reach."""
        return 2 * self.maps[:, len(SCALES) : 2 * len(SCALES)] + 5


def extract(
    observation: Observation, finder: LensFinder, config: FitSettings, restart: Restart | None = None
) -> Features:
    """Fit each image blind and describe what is left."""
    device = observation.image.device
    chunks = observation.split(_CHUNK[device.type])
    return Features.join(map_chunks(lambda chunk: _extract(chunk, finder, config, restart), chunks, device))


def map_coordinates(parameters: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """[B, ..., 2] for `grid_sample`, from positions [B, ...] in pixels."""
    shape = (-1, *[1] * (x.ndim - 1), 1)
    centre = parameters[:, 4:6].view(*shape[:-1], 2)
    return (torch.stack([x, y], -1) - centre) / (HALF_WIDTH * parameters[:, 0].exp().view(shape))


def _extract(observation: Observation, finder: LensFinder, config: FitSettings, restart: Restart | None) -> Features:
    pixels, start = finder(observation, restart)
    fit = fit_smooth(pixels, start, config)
    frame, cells, count = Frame.of(fit), fit.cells, fit.model.shape[1]
    significance, reach = matched_filter(fit, frame, SCALES, config.probes)
    residual, radius = fit.residual[:, :count], fit.parameters[:, 0].exp()
    cell_maps = frame.spread(torch.stack([residual, (residual**2 - 1) / 2, fit.model * cells.side], 1))
    maps = torch.cat([(significance / 3).asinh() * 1.5, reach.log() / 2 - 2.5, (cell_maps / 3).asinh()], 1)

    rank = (fit.model / cells.side).argsort(1, descending=True)
    flux, variance = (
        (values * (cells.root_weight > 0)).gather(1, rank).cumsum(1)
        for values in (
            fit.model * cells.side**2 / (cells.root_weight + 1e-9),
            (cells.side**2 / (cells.root_weight + 1e-9)) ** 2,
        )
    )
    signal_to_noise = (flux / (variance + 1e-9).sqrt()).amax(1)
    misfit = ((fit.residual**2).sum(1) - count) / (2 * count) ** 0.5
    lens, (mean, width) = (
        macro.as_lens(fit.parameters),
        macro.prior(pixels.pixel_scale, config.multipoles, pixels.centre),
    )
    on_arcs = fit.model.square() / (fit.model.square() + 25)
    spreads = [
        *significance.amax((2, 3)).mT,
        *(-significance.amin((2, 3))).mT,
        *significance.square().mean((2, 3)).mT,
        misfit,
        ((residual**2 - 1) * on_arcs).sum(1) / (on_arcs.square().sum(1) + 1).sqrt(),
        residual.abs().amax(1),
        fit.step / 5,
        ((fit.parameters - mean) / width).square().sum(1) / 3,
    ]
    others = [
        fit.strength.log() / 2,
        (signal_to_noise.clamp(min=1) / 150).log(),
        (fit.model.amax(1).clamp(min=1) / 15).log(),
        (fit.source_radius / radius * 5).log(),
        (fit.parameters[:, 0] - mean[:, 0]) * 3,
        (lens.slope - 2) * 4,
        (lens.axis_ratio - 0.75) * 5,
        pixels.correlation * 5,
    ]
    statistics = torch.cat([(torch.stack(spreads, 1) / 3).asinh() * 1.5 - 1, torch.stack(others, 1)], 1)

    place = significance.amax(1).flatten(1).argmax(1)
    offset = (torch.stack([place % SIZE, place // SIZE], 1) - (SIZE - 1) / 2) * SPACING
    failed = fit.inversion.failed | ~(maps.sum((1, 2, 3)) + statistics.sum(1)).isfinite()
    return Features(
        maps=maps.masked_fill(failed[:, None, None, None], 0),
        statistics=statistics.masked_fill(failed[:, None], 0),
        parameters=fit.parameters,
        expected_centre=pixels.centre,
        peak=fit.parameters[:, 4:6] + offset * radius[:, None],
        signal_to_noise=signal_to_noise,
        noise_correlation=pixels.correlation,
        misfit=misfit,
        source_radius=fit.source_radius / radius,
        unexplained=(residual**2 - 1).sum(1) / (cells.data**2).sum(1),
        central_light=_central_light(pixels, fit.parameters),
        failed=failed,
    )


def _central_light(pixels: Pixels, parameters: Tensor) -> Tensor:
    log_radius, x, y = (parameters[:, i, None, None] for i in (0, 4, 5))
    squared = ((pixels.x - x) ** 2 + (pixels.y[:, None] - y) ** 2) / (2 * log_radius).exp()
    inner, ring = pixels.weight * (squared < 0.12), pixels.weight * ((squared - 1).abs() < 0.3)
    centre, arcs = ((weight * pixels.image).sum((1, 2)) / (weight.sum((1, 2)) + 1e-9) for weight in (inner, ring))
    return (centre - 1.5 * arcs) * inner.sum((1, 2)).sqrt()

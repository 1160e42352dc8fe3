"""What the network reads: maps and statistics of what a smooth lens cannot explain."""

import math
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from detector.fit import macro
from detector.fit.matched_filter import SIZE, SPACING, Frame, matched_filter, templates
from detector.fit.smooth import Estimate, SmoothFit
from detector.prepare.pixels import Pixels
from simlens.runtime.batch import Batch
from simlens.runtime.constants import constant

SCALES = (0.1, 0.3, 0.9)
"""The templates' scale radii, in Einstein radii."""
MAPS, STATISTICS = 9, 33
_STRENGTHS = (0.012, 0.025, 0.05, 0.1, 0.2)
"""M_max / (π Σ_crit θ_E²) per unit of scale radius, for a v_max of about 35 to 140 km/s."""
_RING_PLACES, _RING_SCALE, _RING_STRENGTHS = 16, 0.7, (0.05, 0.1)


@dataclass(frozen=True)
class Features(Batch):
    """Of B images. Maps are centred on the fitted lens and scaled by its Einstein radius."""

    maps: Tensor
    """[B, MAPS, SIZE, SIZE]: significance and log reach for each template, residual, its excess, model."""
    statistics: Tensor
    """[B, STATISTICS], none of which changes when the image is mirrored."""
    estimate: Estimate
    peak: Tensor
    """[B, 2] x and y of the likeliest subhalo, in pixels from the middle of the image."""
    log_odds: Tensor
    """[B] the Bayes factor for a subhalo, were the fit perfect and the response linear."""
    ring_odds: Tensor
    """[B] the same for a subhalo of about 1e10 M☉ on the Einstein ring: far below 0 if a sensitive lens shows none."""
    misfit: Tensor
    """[B] (χ² − cells) / sqrt(2 cells)."""
    unsettled: Tensor
    """[B] the squared length of the fit's last step, in σ."""
    signal_to_noise: Tensor
    """[B] total, of the model."""
    source_radius: Tensor
    """[B] rms, in Einstein radii."""
    unexplained: Tensor
    """[B] the share of the data's squared significance that the model leaves, beyond noise."""
    prior_chi_squared: Tensor
    """[B] the χ² of the lens's parameters, multipoles apart, under their prior."""
    failed: Tensor
    """[B] true where the fit broke down, and the rest means nothing."""

    @classmethod
    def of(cls, pixels: Pixels, fit: SmoothFit, probes: int) -> Self:
        frame, cells, tight, residual = Frame.of(fit), fit.lensed.cells, fit.solution.tight, fit.residual
        count, radius = residual.shape[1], fit.lens.einstein_radius
        significance, reach = matched_filter(fit, frame, SCALES, probes)

        # The probes leave the maps' level uncertain, so the best template of each size sets it exactly.
        best = _log_odds(significance, reach).flatten(2).argmax(2, keepdim=True)
        places = (torch.cat([best % SIZE, best // SIZE], 2) - (SIZE - 1) / 2) * SPACING
        shapes = templates(fit, places, constant(SCALES, places))
        (loose_peaks, loose_reach), (tight_peaks, tight_reach) = fit.solution.loose.test(shapes), tight.test(shapes)
        level = (loose_reach / reach.flatten(2).gather(2, best)[..., 0]).clamp(0.6, 1.5)[..., None, None]
        significance, reach = significance / level, reach * level
        by_size = _log_odds(significance, reach).logsumexp((2, 3))
        log_odds = by_size.logsumexp(1) - math.log(len(SCALES) * SIZE**2)
        place = places.gather(1, by_size.argmax(1)[:, None, None].expand(-1, 1, 2))[:, 0]

        cell_maps = frame.spread(torch.stack([residual, (residual**2 - 1) / 2, fit.lensed.model * cells.side], 1))
        maps = torch.cat([(significance / 3).asinh() * 1.5, reach.log() / 2 - 2.5, (cell_maps / 4).asinh()], 1)
        misfit, loose_misfit = (
            (one.residual.square().sum(1) - count) / (2 * count) ** 0.5 for one in (tight, fit.solution.loose)
        )
        lens, signal_to_noise = macro.as_lens(fit.parameters), _signal_to_noise(fit)
        unsettled = fit.solution.loose.distance(fit.parameters.shape[1])
        prior_terms = (fit.solution.offset + fit.solution.loose.change[:, : fit.parameters.shape[1]]).square()
        on_arcs = fit.lensed.model.square() / (fit.lensed.model.square() + 25)
        spreads = [
            *loose_peaks.mT,
            *tight_peaks.mT,
            *(-significance.amin((2, 3))).mT,
            *significance.square().mean((2, 3)).mT,
            log_odds,
            misfit,
            loose_misfit,
            ((residual**2 - 1) * on_arcs).sum(1) / (on_arcs.square().sum(1) + 1).sqrt(),
            residual.abs().amax(1),
            unsettled / 3,
            prior_terms[:, macro.MAIN].sum(1) / 3,
            prior_terms[:, macro.EXTRA].sum(1) / 3,
        ]
        others = [
            *(loose_reach * constant(SCALES, places) / 50).log().mT,
            (tight_reach / loose_reach).log().mean(1) * 2,
            (fit.estimate.strength / 20).log() / 2,
            (signal_to_noise.clamp(min=1) / 150).log(),
            (fit.lensed.model.amax(1).clamp(min=1) / 15).log(),
            (fit.lensed.placed.radius / radius * 5).log(),
            (radius * pixels.pixel_scale / 1.1).log() * 3,
            (lens.slope - 2) * 4,
            (lens.axis_ratio - 0.75) * 5,
            pixels.correlation * 5,
            torch.full_like(radius, pixels.galaxy is not None),
        ]
        statistics = torch.cat([(torch.stack(spreads, 1) / 3).asinh() * 1.5 - 1, torch.stack(others, 1)], 1)
        failed = (
            fit.lensed.inversion.failed
            | fit.solution.loose.inversion.failed
            | ~(maps.sum((1, 2, 3)) + statistics.sum(1)).isfinite()
        )
        return cls(
            maps=maps.masked_fill(failed[:, None, None, None], 0),
            statistics=statistics.masked_fill(failed[:, None], 0),
            estimate=fit.estimate,
            peak=fit.lens.centre + place * radius[:, None],
            log_odds=log_odds,
            ring_odds=_ring_odds(fit),
            misfit=misfit,
            unsettled=unsettled,
            signal_to_noise=signal_to_noise,
            source_radius=fit.lensed.placed.radius / radius,
            unexplained=(tight.residual[:, :count] ** 2 - 1).sum(1) / (cells.data**2).sum(1),
            prior_chi_squared=prior_terms[:, macro.MAIN].sum(1),
            failed=failed,
        )


def log_odds_in(statistics: Tensor) -> Tensor:
    """`Features.log_odds`, from a row that begins with `Features.statistics`. It stops growing at 1,000."""
    return (3 * ((statistics[:, 4 * len(SCALES)] + 1) / 1.5).sinh()).clamp(max=1000)


def _log_odds(significance: Tensor, reach: Tensor) -> Tensor:
    """For a halo of each size at each place, averaged over its mass."""
    masses = constant(_STRENGTHS, reach)[:, None] * constant(SCALES, reach)
    expected = reach[:, None] * masses[..., None, None]
    ratios = (expected * (significance[:, None] - expected / 2)).clamp(min=-30)
    return ratios.logsumexp(1) - math.log(len(_STRENGTHS))


def _ring_odds(fit: SmoothFit) -> Tensor:
    angle = torch.arange(_RING_PLACES, device=fit.lensed.model.device) * (2 * math.pi / _RING_PLACES)
    places = torch.stack([angle.cos(), angle.sin()], 1).expand(len(fit.lensed.model), -1, -1)
    significance, reach = fit.solution.loose.test(templates(fit, places, torch.full_like(angle, _RING_SCALE)))
    expected = reach[..., None] * constant(_RING_STRENGTHS, reach) * _RING_SCALE
    ratios = (expected * (significance[..., None] - expected / 2)).flatten(1)
    return ratios.logsumexp(1) - math.log(ratios.shape[1])


def _signal_to_noise(fit: SmoothFit) -> Tensor:
    cells = fit.lensed.cells
    noise = (cells.root_weight > 0) * cells.side**2 / (cells.root_weight + 1e-9)
    rank = (fit.lensed.model / cells.side).argsort(1, descending=True)
    flux, variance = (values.gather(1, rank).cumsum(1) for values in (fit.lensed.model * noise, noise**2))
    return (flux / (variance + 1e-9).sqrt()).amax(1)

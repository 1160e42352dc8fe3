"""The lens galaxy's light: radial B-splines in log brightness on ellipses, with harmonics for twists and boxiness.

The model describes the galaxy as observed, after the PSF. Arcs and neighbours only ever add light, so the fit
drops whatever stands above it. Lengths here are in arcsec.
"""

import math
from dataclasses import dataclass
from functools import cache
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional

from simlens.runtime.constants import constant

_CORE, _REACH = 0.08, 4.5
"""The profile is flat within the first, and is fitted out to the second."""
_RINGS, _SECTORS, _SPLINES = 36, 40, 10
_HARMONIC_WIDTHS = (0.03, 0.1, 0.015, 0.04)
"""Prior rms, in log brightness, of orders 1 to 4."""
_TOLERANCES = (0.3, 0.2, 0.1, 0.05, 0.025, 0.015, 0.01)
"""For each round of the fit, the fractional error of the model below which nothing counts as an arc."""
_SHAPE, _SKY = slice(0, 4), 4
_RADIAL, _ANGULAR = slice(5, 5 + _SPLINES), slice(5 + _SPLINES, 5 + _SPLINES + 3 * 8)


@dataclass(frozen=True)
class Galaxy:
    """The fitted lens galaxies of B images."""

    light: Tensor
    """[B, H, W] without the sky."""
    sky: Tensor
    centre: Tensor
    """[B, 2]."""
    error: Tensor
    """[B, H, W] by how much a pixel may differ from `light` without being lensed light. Largest in the core."""

    @classmethod
    def fit(cls, image: Tensor, weight: Tensor, x: Tensor, y: Tensor) -> Self:
        """From images [B, H, W] in units of the sky noise, with pixels at `x` [B, 1, W] and `y` [B, H, 1]."""
        centre = _brightest_core(image, weight, x, y)
        bins = _Bins.of(image, weight, x, y, centre)
        prior_mean = parameters = functional.pad(centre, [0, _ANGULAR.stop - 2])
        for turn, tolerance in enumerate(_TOLERANCES):
            # The harmonics wait until the ellipses fit, or they would stand in for them.
            precision = _precision(1.0 if turn >= 3 else 0.01, image.device)
            log_light, design = _linearised(parameters, bins.x, bins.y)
            # The first round has no model yet, so it expands about the data.
            light = log_light.exp() if turn else torch.maximum(bins.mean, bins.variance.sqrt())
            design = design * light[..., None]
            design[..., _SKY] = 1
            residual = bins.mean - light - parameters[:, _SKY, None]
            weights = bins.filled / (bins.variance + (light * _uncertainty(bins.squared_radius, tolerance)) ** 2)
            weighted = design.mT * (weights * _inliers(residual * weights.sqrt()))[:, None]
            target = residual + light * (light.log() - log_light)
            pull = weighted @ target[..., None] - precision @ (parameters - prior_mean)[..., None]
            step = torch.linalg.solve_ex((weighted @ design + precision).double(), pull.double()).result[..., 0].float()
            step[:, _SHAPE] = step[:, _SHAPE].clamp(-0.2, 0.2)
            parameters = parameters + step

        offset_x, offset_y = x - parameters[:, 0, None, None], y - parameters[:, 1, None, None]
        light = _log_light(parameters, *(axis.expand_as(image).flatten(1) for axis in (x, y))).exp().view_as(image)
        return cls(
            light, parameters[:, _SKY], parameters[:, :2], light * _uncertainty(offset_x**2 + offset_y**2, 0.005)
        )


def corrections(light: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """[B, V, N]: the ways, each of 1σ, in which the `light` at offsets [B, N] from the centre may be wrong.

    Faint arcs bias the fit of the galaxy alone, so the lens model solves for these together with the source.
    """
    place, waves = _radial_place(x**2 + y**2), _waves(x, y)
    waves = waves * constant((0.03, 0.05, 0.01, 0.02) * 2, waves)
    shapes = [0.05 * _powers(place), waves, waves.unflatten(-1, (2, 4))[..., :2].flatten(-2) * place[..., None]]
    return functional.pad(light[..., None] * torch.cat(shapes, -1), [0, 1], value=0.3).mT


@dataclass(frozen=True)
class _Bins:
    """The image averaged on a polar grid. Fields are [B, rings × sectors]."""

    x: Tensor
    y: Tensor
    squared_radius: Tensor
    mean: Tensor
    variance: Tensor
    filled: Tensor

    @classmethod
    def of(cls, image: Tensor, weight: Tensor, x: Tensor, y: Tensor, centre: Tensor) -> Self:
        x, y = torch.broadcast_tensors(x - centre[:, 0, None, None], y - centre[:, 1, None, None])
        ring = ((x**2 + y**2) / _CORE**2).log1p() * (_RINGS / math.log1p((_REACH / _CORE) ** 2))
        sector = (torch.atan2(y, x) / (2 * math.pi) + 0.5) * _SECTORS
        index = ring.long().clamp(max=_RINGS) * _SECTORS + sector.long().clamp(max=_SECTORS - 1)
        planes = torch.stack([weight, weight * x, weight * y, weight * image], 1).flatten(2)
        sums = planes.new_zeros(len(image), 4, (_RINGS + 1) * _SECTORS)
        total, *moments = sums.scatter_add_(2, index.flatten(1)[:, None].expand_as(planes), planes)[
            ..., :-_SECTORS
        ].unbind(1)
        variance = 1 / total.clamp(min=1e-8)
        x, y, mean = (values * variance for values in moments)
        return cls(x + centre[:, :1], y + centre[:, 1:], x**2 + y**2, mean, variance, total > 0)


def _brightest_core(image: Tensor, weight: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """[B, 2]. A thin arc may outshine the galaxy, so this looks for the brightest disc, preferring the middle."""
    axis = torch.linspace(-1.8, 1.8, 37, device=image.device)
    across, up = (
        ((pixel.flatten(1)[:, None] - axis[:, None]) / 0.07).square().clamp(max=40).mul(-0.5).exp() for pixel in (x, y)
    )
    seen = (weight > 0).float()
    flux, total = (up @ plane @ across.mT for plane in (seen * image, seen))
    smooth = flux / (total + 1e-6)
    floor = -functional.max_pool2d(-smooth, 5, 1, 2)
    merit = floor * (-(axis**2 + axis[:, None] ** 2) / (2 * 0.7**2)).exp()
    best = merit.flatten(1).argmax(1)
    near = ((axis - axis[best % 37, None, None]) ** 2 + (axis[:, None] - axis[best // 37, None, None]) ** 2) < 0.25**2
    share = (smooth / smooth.flatten(1).gather(1, best[:, None])[..., None].abs().clamp(min=1e-3)).clamp(
        1e-3, 3
    ) ** 4 * near
    return torch.stack([share.sum(1) @ axis, share.sum(2) @ axis], 1) / share.sum((1, 2))[:, None]


@cache
def _precision(freedom: float, device: torch.device) -> Tensor:
    """[K, K] of the prior on centre, ellipticity, sky, spline and harmonic coefficients."""
    harmonics = [freedom * width * share for share in (1, 1, 0.5) for width in _HARMONIC_WIDTHS * 2]
    precision = torch.tensor([0.1, 0.1, 0.3, 0.3, 1.0] + [30.0] * _SPLINES + harmonics).pow(-2).diag()
    bends = torch.eye(_SPLINES).diff(3, dim=0)
    # The core follows the PSF, and may bend sharply. Where the arcs lie, a galaxy's profile hardly does.
    bends = bends / torch.tensor([1.0, 0.5, 0.15] + [0.04] * (_SPLINES - 6))[:, None]
    precision[_RADIAL, _RADIAL] += bends.mT @ bends
    return precision.to(device)


def _uncertainty(squared_radius: Tensor, floor: float) -> Tensor:
    return floor + 0.1 / (1 + squared_radius / 0.12**2)


def _inliers(residual: Tensor) -> Tensor:
    """Weights for bins whose residuals are given in σ. A bin's neighbours reveal the faint edge of an arc."""
    polar = functional.pad(residual.clamp(-6, 6).unflatten(1, (_RINGS, _SECTORS)), [1, 1], "circular")
    around = 3 * functional.avg_pool2d(polar[:, None], 3, 1, (1, 0)).flatten(1)
    return 1 / (1 + (around.clamp(min=0) / 2.5) ** 4 + (residual.clamp(min=0) / 2.5) ** 4 + (residual / 5) ** 2)


def _radial_place(squared_radius: Tensor) -> Tensor:
    """Half the log radius, about 0 at 1″ and softened in the core."""
    return (squared_radius + _CORE**2).log() / 4


def _powers(place: Tensor) -> Tensor:
    return torch.stack([torch.ones_like(place), place, place**2], -1)


def _waves(x: Tensor, y: Tensor) -> Tensor:
    """[..., 8]: cosines, then sines, of orders 1 to 4."""
    phase = torch.atan2(y, x)[..., None] * torch.arange(1, 5, device=x.device)
    return torch.cat([phase.cos(), phase.sin()], -1)


def _frame(parameters: Tensor, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """Offsets [B, N] in the frame in which the galaxy is round."""
    centre_x, centre_y, e_1, e_2 = parameters[:, _SHAPE, None].unbind(1)
    x, y = x - centre_x, y - centre_y
    return (1 - e_1) * x - e_2 * y, (1 + e_1) * y - e_2 * x


def _splines(place: Tensor) -> Tensor:
    """[..., splines] uniform cubic B-splines from the core to beyond the reach."""
    low, high = math.log(_CORE) / 2, math.log(1.3 * _REACH) / 2
    knot = (place.clamp(max=high) - low) * ((_SPLINES - 3) / (high - low)) + 1
    gap = (knot[..., None] - torch.arange(_SPLINES, device=place.device)).abs_()
    return ((2 - gap).relu_() ** 3).sub_((1 - gap).relu_() ** 3, alpha=4) / 6


def _log_light(parameters: Tensor, x: Tensor, y: Tensor) -> Tensor:
    x, y = _frame(parameters, x, y)
    place = _radial_place(x**2 + y**2)
    angular = (_powers(place) @ parameters[:, _ANGULAR].unflatten(1, (3, 8)) * _waves(x, y)).sum(-1)
    return ((_splines(place) @ parameters[:, _RADIAL, None])[..., 0] + angular).clamp(-20, 20)


def _linearised(parameters: Tensor, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """The log light [B, N] and its derivatives [B, N, K]. Centre and shape act through the radius alone."""
    u, v = _frame(parameters, x, y)
    squared = u**2 + v**2
    place = _radial_place(squared)
    splines = _splines(place)
    slope = ((_splines(place + 0.01) - splines) @ parameters[:, _RADIAL, None])[..., 0] / 0.01
    e_1, e_2 = parameters[:, 2:4, None].unbind(1)
    x, y = x - parameters[:, :1], y - parameters[:, 1:2]
    inward = [(1 - e_1) * u - e_2 * v, (1 + e_1) * v - e_2 * u, u * x - v * y, u * y + v * x, torch.zeros_like(u)]
    shape = torch.stack(inward, -1) * (-slope / 2 / (squared + _CORE**2))[..., None]
    linear = torch.cat([splines, (_powers(place)[..., None] * _waves(u, v)[..., None, :]).flatten(2)], -1)
    return (linear @ parameters[:, _RADIAL.start :, None])[..., 0].clamp(-20, 20), torch.cat([shape, linear], -1)

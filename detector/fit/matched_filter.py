"""How much of a fit's residual looks like a subhalo, over position and size.

A subhalo changes the data by −PSF ∗ (∇S · α). Correlating that template with the residual, for all
positions at once, is one convolution. Its variance, with the source and lens marginalised, comes from passing
noise through the same fit and the same convolution.
"""

from dataclasses import dataclass
from functools import lru_cache
from typing import Self

import torch
from torch import Tensor

from detector.fit.smooth import SmoothFit
from simlens.profiles.haloes import NFW

SIZE = 24
HALF_WIDTH = 2.0
"""Maps are SIZE² and reach this many Einstein radii from the fitted centre."""
SPACING = 2 * HALF_WIDTH / SIZE
_PERIOD = 2 * SIZE


@dataclass(frozen=True)
class Frame:
    """Spreads values from the cells of a fit onto the map grid."""

    index: Tensor
    weight: Tensor

    @classmethod
    def of(cls, fit: SmoothFit) -> Self:
        offset = torch.stack([fit.lensed.cells.x, fit.lensed.cells.y], 1) - fit.lens.centre[..., None]
        coordinate = offset / (SPACING * fit.lens.einstein_radius[:, None, None]) + (SIZE - 1) / 2
        low = coordinate.floor()
        node = torch.stack([low, low + 1], 2)
        inside = (node >= 0) & (node < SIZE)
        weight = torch.where(inside, 1 - (node - coordinate[:, :, None]).abs(), 0)
        node = torch.where(inside, node, 0).long()
        index = node[:, 1, :, None] * SIZE + node[:, 0, None]
        return cls(index.flatten(1, 2), (weight[:, 1, :, None] * weight[:, 0, None]).flatten(1, 2))

    def spread(self, values: Tensor) -> Tensor:
        """[B, V, P] to [B, V, SIZE, SIZE], keeping each sum."""
        shares = (values[:, :, None] * self.weight[:, None]).flatten(2)
        maps = values.new_zeros(*values.shape[:2], SIZE**2)
        return maps.scatter_add_(2, self.index.flatten(1)[:, None].expand_as(shares), shares).unflatten(2, (SIZE, SIZE))


def matched_filter(fit: SmoothFit, frame: Frame, scales: tuple[float, ...], probes: int) -> tuple[Tensor, Tensor]:
    """Significance and reach, each [B, scales, SIZE, SIZE], for NFW scale radii `scales` in Einstein radii.

    Reach is the significance that a halo of M_max = π Σ_crit θ_E² would have, were the response linear. Both have a
    relative error of 1 / sqrt(2 `probes`), which varies slowly over a map.
    """
    residuals = torch.cat([fit.residual[:, None], fit.solution.loose.noise_residuals(probes)], 1)
    pulls = (residuals @ fit.lensed.cells.blur.mT)[:, :, None] * (
        fit.lensed.gradient * fit.lens.einstein_radius[:, None, None]
    )[:, None]
    spectra = torch.fft.rfft2(frame.spread(pulls.flatten(1, 2)), (_PERIOD, _PERIOD)).unflatten(1, (-1, 2))
    significance, reach = [], []
    for kernel in _kernels(scales, pulls.device):
        product = (spectra[:, :, 0] * kernel[0]).addcmul_(spectra[:, :, 1], kernel[1])
        response = torch.fft.irfft2(product)[..., :SIZE, :SIZE]
        reach.append(response[:, 1:].square().mean(1).sqrt() + 1e-6)
        significance.append(response[:, 0] / reach[-1])
    return torch.stack(significance, 1), torch.stack(reach, 1)


def templates(fit: SmoothFit, places: Tensor, scales: Tensor) -> Tensor:
    """[B, T, P] data from haloes at `places` [B, T, 2] with `scales` [T], in the units of the maps."""
    radius = fit.lens.einstein_radius[:, None, None]
    cells = (torch.stack([fit.lensed.cells.x, fit.lensed.cells.y], 1) - fit.lens.centre[..., None]) / radius
    offset = places[..., None] - cells[:, None]
    pull = _pull(offset.square().sum(2), scales[:, None])
    return (radius * pull * (offset * fit.lensed.gradient[:, None]).sum(2)) @ fit.lensed.cells.blur


def _pull(squared_distance: Tensor, scale: Tensor) -> Tensor:
    """A halo's deflection over the distance from it."""
    squared_distance = squared_distance + 1e-8
    return NFW().projected_mass(squared_distance.sqrt() / scale) / squared_distance


@lru_cache(maxsize=8)
def _kernels(scales: tuple[float, ...], device: torch.device) -> Tensor:
    axis = torch.fft.fftfreq(_PERIOD, 1 / (_PERIOD * SPACING), dtype=torch.float64)
    offset = torch.stack(torch.meshgrid(axis, axis, indexing="xy"))
    pull = _pull((offset**2).sum(0), axis.new_tensor(scales)[:, None, None])
    return torch.fft.rfft2((pull[:, None] * offset).float()).to(device)

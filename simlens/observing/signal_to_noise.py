"""Total S/N: summed flux over the root of summed variance, within the best mask of brightest pixels."""

import torch
from torch import Tensor

_LEVELS = 128
_DYNAMIC_RANGE = 6.0
"""e-folds of pixel S/N below the peak. Fainter pixels cannot be in the best mask."""


def total_signal_to_noise(signal: Tensor, variance: Tensor) -> Tensor:
    """[B] for noiseless lensed images and their variance, both [B, H, W]."""
    flux, noise = _nested_sums(signal, variance)
    return (flux / noise.sqrt()).amax(1)


def flux_factor(signal: Tensor, background: Tensor, exposure: float, target: Tensor) -> Tensor:
    """[B] factors on `signal` that bring its total S/N to `target`, given its own Poisson noise."""
    flux, noise = _nested_sums(signal, background)
    poisson = target[:, None] ** 2 / (2 * exposure)
    return ((poisson + (poisson**2 + target[:, None] ** 2 * noise).sqrt()) / flux).amin(1)


def _nested_sums(signal: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
    """Sums within contours of pixel S/N. The optimum is flat, so contours do as well as a full sort."""
    signal, variance = signal.flatten(1), variance.flatten(1)
    rank = (signal * variance.rsqrt()).clamp_(min=1e-20).log_()
    level = (rank.amax(1, keepdim=True) - rank).mul_(_LEVELS / _DYNAMIC_RANGE).clamp_(max=_LEVELS).long()
    flux, noise = (
        torch.zeros_like(signal[:, :1]).repeat(1, _LEVELS + 1).scatter_add_(1, level, values).cumsum(1)
        for values in (signal, variance)
    )
    return flux, noise

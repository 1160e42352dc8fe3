"""Observations made ready to fit. Positions in this package are in pixels from the middle of the image."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional

from simlens.observation import Observation
from simlens.psf import convolve

SIDES = (4, 2, 1)
"""Of the blocks of pixels that the fit works with."""
_SMALLEST = 64
_LARGEST = 256
"""Pixels on a side. A larger cutout is cropped about its middle."""


@dataclass(frozen=True)
class Pixels:
    """A batch of images in units of their own sky noise, padded to whole blocks."""

    image: Tensor
    weight: Tensor
    """Inverse variance; 0 where masked."""
    x: Tensor
    y: Tensor
    psf: Tensor
    pixel_scale: Tensor
    correlation: Tensor
    """[B] measured between adjacent pixels' noise."""
    centre: Tensor
    """[B, 2] where the lens is expected."""

    @classmethod
    def of(cls, observation: Observation) -> Self:
        """Where the noise is correlated or misstated, the weights follow its measured size on an arc's scale."""
        observation = observation.cropped(_LARGEST)
        height, width = observation.image.shape[1:]
        noise = observation.noise.masked_fill(observation.mask, torch.nan)
        scatter, correlation = _measure_noise(observation.image / noise)
        excess = (scatter * (1 + 4 / 3 * correlation)).clamp(0.3, 5).log()
        # The measurement has an error of a few per cent, which a correct noise map should not inherit.
        noise = noise * (excess * (excess.abs() * 10 - 1).clamp(0, 1)).exp()[:, None, None]
        unit = noise[:, ::2, ::2].flatten(1).nanmedian(1).values[:, None, None]
        padding = [0, max(-width % 4, _SMALLEST - width), 0, max(-height % 4, _SMALLEST - height)]
        image, weight = (
            functional.pad(values.masked_fill(observation.mask, 0).float(), padding)
            for values in (observation.image / unit, (unit / noise) ** 2)
        )
        x = torch.arange(image.shape[2], device=image.device) - (width - 1) / 2
        y = torch.arange(image.shape[1], device=image.device) - (height - 1) / 2
        psf, pixel_scale = observation.psf.float(), observation.pixel_scale.float()
        return cls(image, weight, x, y, psf, pixel_scale, correlation.float(), image.new_zeros(len(image), 2))

    def denoised(self) -> tuple[Tensor, Tensor]:
        """The image with each place smoothed just enough to be seen, and the S/N of that."""
        widths = self.x.new_tensor([0.8, 1.5, 3.0])[:, None, None]
        across, up = (
            ((axis - axis[:, None]) / widths).square().clamp(max=40).mul(-0.5).exp() for axis in (self.x, self.y)
        )
        flux, total = (up @ plane[:, None] @ across for plane in (self.weight * self.image, self.weight))
        total = total + 1e-3
        # A Gaussian kernel's squares add up to half its sum.
        means, ratios = flux / total, flux / (total / 2).sqrt()
        brightness, wide = means[:, 2], ratios[:, 2]
        for scale in (1, 0):
            brightness = brightness.lerp(means[:, scale], (ratios[:, scale] / 2 - 2).clamp(0, 1))
        # Wide smoothing spreads bright arcs, so it only speaks for faint places.
        significance = torch.maximum(ratios[:, :2].amax(1), wide.clamp(max=5) + wide.clamp(min=1).log() / 4)
        return brightness.clamp(min=0), significance

    @cached_property
    def responses(self) -> Tensor:
        """[B, 3, 3, n, n]: the mean light in a block of one side from a unit block of another, by their offset."""
        padded = functional.pad(self.psf, [3 - max(0, self.psf.shape[-1] // 2 - 20)] * 4)
        sides, pixel = torch.tensor(SIDES, device=padded.device), torch.arange(4, device=padded.device)
        partner = pixel + torch.arange(-3, 4, device=padded.device)[:, None]
        pairs = (pixel < sides[:, None, None, None]) & (partner >= 0) & (partner < sides[:, None, None])
        overlap = pairs.sum(-1) / sides[:, None, None]
        return convolve(padded[:, None, None], overlap[..., :, None] * overlap[..., None, :])


def _measure_noise(whitened: Tensor) -> tuple[Tensor, Tensor]:
    """The rms of the noise in [B, H, W] and its correlation, from mixed differences, which arcs hardly enter."""
    scatters = []
    for lag in (1, 2):
        rows = whitened[:, lag:] - whitened[:, :-lag]
        scatters.append((rows[..., lag:] - rows[..., :-lag]).abs().flatten(1).nanmedian(1).values / 1.349)
    near, far = scatters
    measured = far > 0
    return torch.where(measured, far, 1), torch.where(measured, 1 - near / far, 0).clamp(0, 0.7)

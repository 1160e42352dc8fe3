"""Observations made ready to fit. Positions in this package are in pixels from the middle of the image."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional

from detector.prepare.lens_light import Galaxy
from simlens.observing.observation import Observation
from simlens.observing.psf import convolve
from simlens.runtime.batch import Batch
from simlens.runtime.constants import constant

SIDES = (4, 2, 1)
"""Of the blocks of pixels that the fit works with."""
_SMALLEST = 64
LARGEST = 256
"""Pixels on a side. A larger cutout is cropped about its middle."""


@dataclass(frozen=True)
class Pixels(Batch):
    """A batch of images in units of their own sky noise, padded to whole blocks."""

    image: Tensor
    weight: Tensor
    """Inverse variance; 0 where masked."""
    shape: tuple[int, int]
    """Height and width before the padding."""
    psf: Tensor
    pixel_scale: Tensor
    correlation: Tensor
    """[B] measured between adjacent pixels' noise."""
    centre: Tensor
    """[B, 2] where the lens is expected."""
    unit: Tensor
    """[B] the observation's flux per unit of `image`."""
    scatter: Tensor
    """[B] the measured rms of single pixels, in units of the σ that `weight` states."""
    galaxy: Tensor | None = None
    """The lens galaxy's light, if it has been fitted and taken out of `image`."""

    @classmethod
    def of(cls, observation: Observation) -> Self:
        """From images that all hold their lens galaxy, which is then subtracted, or of which none does.

        Where the noise is correlated or misstated, the weights follow its measured size on an arc's scale.
        """
        observation = observation.cropped(LARGEST)
        (height, width), mask = observation.image.shape[1:], observation.mask
        unit = observation.noise.masked_fill(mask, torch.nan)[:, ::2, ::2].flatten(1).nanmedian(1).values[:, None, None]
        image, weight = (
            values.masked_fill(mask, 0).float()
            for values in (observation.image / unit, (unit / observation.noise) ** 2)
        )
        padding = [0, max(-width % 4, _SMALLEST - width), 0, max(-height % 4, _SMALLEST - height)]
        pixel_scale, centre, galaxy = observation.pixel_scale.float(), image.new_zeros(len(image), 2), None
        if observation.has_lens_light.any():
            scale = pixel_scale[:, None, None]
            galaxy = Galaxy.fit(
                image, weight, _axis(width, width, image) * scale, _axis(height, height, image)[:, None] * scale
            )
            image, centre = image - galaxy.light - galaxy.sky[:, None, None], galaxy.centre / scale[:, 0]

        scatter, correlation = _measure_noise((image * weight.sqrt()).masked_fill(mask, torch.nan))
        excess = (scatter * (1 + 4 / 3 * correlation)).clamp(0.3, 5).log()
        # The measurement has an error of a few per cent, which a correct noise map should not inherit.
        excess = (excess * (excess.abs() * 10 - 1).clamp(0, 1)).exp()[:, None, None]
        light = None
        if galaxy is not None:
            weight = weight / (1 + weight * (galaxy.error / excess) ** 2)
            light = functional.pad(galaxy.light / excess, padding)
        image, weight = (functional.pad(values, padding) for values in (image / excess, weight))
        scales = (unit * excess).flatten().float(), scatter / excess.flatten()
        return cls(
            image, weight, (height, width), observation.psf.float(), pixel_scale, correlation, centre, *scales, light
        )

    @property
    def x(self) -> Tensor:
        return _axis(self.image.shape[2], self.shape[1], self.image)

    @property
    def y(self) -> Tensor:
        return _axis(self.image.shape[1], self.shape[0], self.image)

    @cached_property
    def responses(self) -> Tensor:
        """[B, 3, 3, n, n]: the mean light in a block of one side from a unit block of another, by their offset."""
        padded = functional.pad(self.psf, [3 - max(0, self.psf.shape[-1] // 2 - 20)] * 4)
        pixel = torch.arange(4, device=padded.device)
        sides = constant(SIDES, pixel)
        partner = pixel + torch.arange(-3, 4, device=padded.device)[:, None]
        pairs = (pixel < sides[:, None, None, None]) & (partner >= 0) & (partner < sides[:, None, None])
        overlap = pairs.sum(-1) / sides[:, None, None]
        return convolve(padded[:, None, None], overlap[..., :, None] * overlap[..., None, :])


def _axis(padded: int, side: int, like: Tensor) -> Tensor:
    return torch.arange(padded, device=like.device) - (side - 1) / 2


def _measure_noise(whitened: Tensor) -> tuple[Tensor, Tensor]:
    """The rms of the noise in [B, H, W] and its correlation, from mixed differences, which arcs hardly enter."""
    scatters = []
    for lag in (1, 2):
        rows = whitened[:, lag:] - whitened[:, :-lag]
        scatters.append((rows[..., lag:] - rows[..., :-lag])[:, ::2].abs().flatten(1).nanmedian(1).values / 1.349)
    near, far = scatters
    measured = far > 0
    return torch.where(measured, far, 1), torch.where(measured, 1 - near / far, 0).clamp(0, 0.7)

"""Small networks that guess the smooth lens closely enough for the fit to converge from there."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from detector.fit import macro
from detector.fit.pixels import Pixels
from detector.fit.smooth import Restart
from simlens.observation import Observation

_SIZE, _SPACING = 48, 0.1
"""The network sees _SIZE² samples, _SPACING arcsec apart, about where the lens is expected."""
_NEAR, _NEAR_ON_RESTART, LOCATOR_RANGE = 0.2, 0.35, 1.0
"""Arcsec from the middle of the image."""


def thumbnail(pixels: Pixels) -> Tensor:
    """[B, 1, 48, 48]: the image on a fixed angular grid, scaled to its brightest significant feature."""
    target = (torch.arange(_SIZE, device=pixels.x.device) - (_SIZE - 1) / 2) * _SPACING
    offsets = (
        (axis - centre[:, None, None]) * pixels.pixel_scale[:, None, None] - target[:, None]
        for axis, centre in zip((pixels.x, pixels.y), pixels.centre.unbind(1), strict=True)
    )
    across, up = ((offset / (0.55 * _SPACING)).square().clamp(max=40).mul(-0.5).exp() for offset in offsets)
    flux, total = (up @ plane @ across.mT for plane in (pixels.weight * pixels.image, pixels.weight))
    # Dividing by the typical weight, not the local one, mutes the noise that the lens galaxy leaves.
    image = flux / (total + total.amax((1, 2), keepdim=True) / 2 + 1e-6)
    return torch.asinh(5 * image / (image.amax((1, 2), keepdim=True).abs() + 1e-6))[:, None]


class Guesser(nn.Module):
    """From a `thumbnail` to lens parameters, in standard deviations from the prior's mean."""

    def __init__(self) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        for inputs, outputs, kernel, stride in (
            (1, 24, 6, 2),
            (24, 48, 4, 2),
            (48, 48, 3, 1),
            (48, 64, 3, 2),
        ):
            layers += [
                nn.Conv2d(inputs, outputs, kernel, stride, (kernel - 1) // 2, bias=False),
                nn.BatchNorm2d(outputs),
                nn.ReLU(),
            ]
        for inputs, outputs in ((64 * 6 * 6, 256), (256, 256)):
            layers += [
                nn.Flatten(),
                nn.Linear(inputs, outputs, bias=False),
                nn.BatchNorm1d(outputs),
                nn.SiLU(),
            ]
        self.layers = nn.Sequential(*layers, nn.Linear(256, 8))

    def forward(self, thumbnails: Tensor) -> Tensor:
        return self.layers(thumbnails.contiguous(memory_format=torch.channels_last))


class LensFinder(nn.Module):
    """Two guessers. One, trained on lenses far from the middle, says where the other is to look."""

    def __init__(self) -> None:
        super().__init__()
        self.locator, self.guesser = Guesser(), Guesser()

    def forward(self, observation: Observation, restart: Restart | None = None) -> tuple[Pixels, Tensor]:
        """The images, with where each lens is expected, and [B, 8] parameters for `fit_smooth` to start from."""
        pixels = Pixels.of(observation)
        centre = _guess(self.locator, pixels)[:, 4:6]
        # Near the middle, the middle itself is the better estimate. A restart gives it a second chance.
        moved = centre.norm(dim=1) * pixels.pixel_scale > (_NEAR if restart is None else _NEAR_ON_RESTART)
        pixels = replace(pixels, centre=centre * moved[:, None])
        start = _guess(self.guesser, pixels)
        if restart is not None:
            start[:, 2:4] *= restart.ellipticity
            start[:, 6:8] *= restart.shear
        return pixels, start


def _guess(network: Guesser, pixels: Pixels) -> Tensor:
    mean, width = macro.prior(pixels.pixel_scale, 0, pixels.centre)
    return mean + width * network(thumbnail(pixels))

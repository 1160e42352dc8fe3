"""A small network that guesses the smooth lens closely enough for the fit to converge from there."""

import torch
from torch import Tensor, nn

from detector.fit import macro
from detector.fit.pixels import Pixels

_SIZE, _SPACING = 48, 0.1
"""The network sees _SIZE² samples, _SPACING arcsec apart, about the middle of the image."""


def thumbnail(pixels: Pixels) -> Tensor:
    """[B, 1, 48, 48]: the image on a fixed angular grid, scaled to its brightest significant feature."""
    target = (torch.arange(_SIZE, device=pixels.x.device) - (_SIZE - 1) / 2) * _SPACING
    across, up = (
        ((axis * pixels.pixel_scale[:, None, None] - target[:, None]) / (0.55 * _SPACING))
        .square()
        .clamp(max=40)
        .mul(-0.5)
        .exp()
        for axis in (pixels.x, pixels.y)
    )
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

    def start(self, pixels: Pixels) -> Tensor:
        """[B, 8] parameters for `fit_smooth` to start from."""
        mean, width = macro.prior(pixels.pixel_scale, 0)
        return mean + width * self(thumbnail(pixels))

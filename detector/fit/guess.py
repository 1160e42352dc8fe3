"""A small network that guesses the smooth lens closely enough for the fit to converge from there."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from detector.fit import macro
from detector.prepare.pixels import Pixels

GUESSES = 4
_SIZE, _SPACING = 48, 0.1
"""The network sees _SIZE² samples, _SPACING arcsec apart, about where the lens is expected."""
_NEAR = 0.2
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


class LensFinder(nn.Module):
    """From a `thumbnail` to GUESSES sets of lens parameters, in standard deviations from the prior's mean."""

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
        self.layers = nn.Sequential(*layers, nn.Linear(256, macro.COUNT * GUESSES))

    def forward(self, thumbnails: Tensor) -> Tensor:
        return self.layers(thumbnails.contiguous(memory_format=torch.channels_last)).unflatten(
            1, (GUESSES, macro.COUNT)
        )

    def locate(self, pixels: Pixels) -> tuple[Pixels, Tensor]:
        """The images, with where each lens is expected, and [B, GUESSES + 1, 8] starts for a fit, likeliest first."""
        first, moved = self._guess(pixels, turned=True)[:, :1], torch.zeros_like(pixels.centre[:, :1], dtype=torch.bool)
        if pixels.galaxy is None:
            # Near the middle, the middle itself is the better estimate.
            moved = first[..., macro.CENTRE].norm(dim=2) * pixels.pixel_scale[:, None] > _NEAR
            pixels = replace(pixels, centre=first[:, 0, macro.CENTRE] * moved)
        second = self._guess(pixels, turned=False)
        return pixels, torch.cat([second[:, :1].lerp(first, 0.5 * ~moved[..., None]), second[:, 1:], first], 1)

    def _guess(self, pixels: Pixels, turned: bool) -> Tensor:
        """Turning the picture upside down gives errors of its own, and changes nothing but the sign of the centre."""
        mean, width = macro.prior(pixels.pixel_scale, 0, pixels.centre)
        if turned:
            width[:, macro.CENTRE] *= -1
        return mean[:, None] + width[:, None] * self(thumbnail(pixels).flip((2, 3) if turned else ()))

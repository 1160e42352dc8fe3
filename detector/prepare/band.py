"""One image made ready for the modeller: cut out, cleaned, its foreground fitted and its noise measured."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import torch
from scipy import ndimage

from detector.prepare.artefacts import blank, spikes
from detector.prepare.cutouts import Hints, Place
from detector.prepare.foreground import BLIND, Foreground
from detector.prepare.gaussians import Blur, smoothed
from detector.prepare.noise import Noise, rebalanced
from detector.prepare.pixels import Pixels
from simlens.observing.observation import Observation

_REACH, _WIDEST_PSF = 4.5, 41
"""Arcsec from the lens to the window's edge, and pixels."""
_SEEN, _GRAIN = 0.06, 0.07
"""Arcsec: the smoothing under which light is looked at, and that under which a galaxy's roughness is."""
_NEIGHBOUR_ERROR = 0.03
_NO_NEIGHBOURS = np.zeros((0, 3))


@dataclass(frozen=True)
class Band:
    """Pictures cover a window about the lens, in units of the stated sky noise. Places are pixels from its middle."""

    observation: Observation
    """The window as it was given, a batch of one."""
    corner: np.ndarray
    """x and y of its first pixel in the user's image."""
    origin: np.ndarray
    """x and y of its middle, in pixels from the middle of that image."""
    expected: np.ndarray
    """Where the lens was expected."""
    unit: float
    image: np.ndarray
    stated: np.ndarray
    """The inverse variance that the noise map gives, `rebalanced`, and 0 on bad pixels."""
    psf: np.ndarray
    blur: Blur
    noise: Noise
    foreground: Foreground
    artefacts: np.ndarray
    has_cosmic_rays: bool
    foreign: np.ndarray
    """True on the bright parts of neighbours, and on other sources' arcs."""
    arcs: np.ndarray
    """The lensed light, as far as it has been modelled."""
    neighbours: np.ndarray
    """[n, 3] x, y and size of those whose light is in `foreground`."""

    @classmethod
    def of(cls, observation: Observation, hints: Hints) -> Self:
        """From a batch of one. The work is done on the host, so that every device gets the same masks."""
        scale, sides = float(observation.pixel_scale), np.array(observation.image.shape[:0:-1])
        expected = (sides - 1) / 2 + (hints.centre or 0)
        reach = max(_REACH, 1.8 * (hints.einstein_radius or 0)) / scale
        corner, stop = (np.clip(np.rint(expected + 0.5 + side * reach), 0, sides).astype(int) for side in (-1, 1))
        window, margin = (
            (..., *map(slice, corner[::-1], stop[::-1])),
            max(0, observation.psf.shape[-1] - _WIDEST_PSF) // 2,
        )
        kernel = observation.psf[:, margin : -margin or None, margin : -margin or None]
        planes = {name: getattr(observation, name)[window] for name in ("image", "noise", "mask")}
        observation = replace(observation, psf=kernel / kernel.sum(), **planes)
        image, sigma, mask, psf = (getattr(observation, name)[0].cpu().numpy() for name in (*planes, "psf"))
        mask = mask | blank(image)
        unit = float(np.median(sigma[~mask])) if not mask.all() else 1.0
        image, stated = (np.where(mask, 0, plane).astype(np.float32) for plane in (image / unit, (unit / sigma) ** 2))

        expected = expected - (corner + stop - 1) / 2
        centre, sign = _galaxy(
            image, stated, expected, scale, bool(observation.has_lens_light), hints.centre is not None
        )
        blur, nothing = Blur(psf, image.shape), np.zeros(image.shape, bool)
        foreground = Foreground.starting(image, stated, centre, sign, scale)
        foreground = foreground.fitted(image, stated, blur, BLIND, _NO_NEIGHBOURS)
        residual = np.where(mask, 0, image - foreground.light)
        noise = Noise.of(residual, stated * (foreground.error(0.01) ** 2 * stated < 0.3))
        with np.errstate(divide="ignore"):
            artefacts, many = spikes(residual, np.sqrt(noise.scatter**2 / stated + foreground.error(0.01) ** 2), psf)
        parts = psf, blur, noise, foreground, artefacts, many, nothing, 0 * image, _NO_NEIGHBOURS
        return cls(observation, corner, (corner + stop - sides) / 2, expected, unit, image, stated, *parts)

    @property
    def pixel_scale(self) -> float:
        return float(self.observation.pixel_scale)

    @property
    def has_galaxy(self) -> bool:
        return bool(self.observation.has_lens_light)

    @property
    def has_own_psf(self) -> bool:
        """Whether the fit has changed the stated one."""
        return not np.allclose(self.psf, self.observation.psf[0].cpu().numpy())

    def in_window(self, places: Sequence[Place | None]) -> np.ndarray:
        """x + iy, of `places` from the middle of the user's image."""
        return np.array([complex(*place) for place in places if place], complex) - complex(*self.origin)

    @property
    def mask(self) -> np.ndarray:
        return (self.stated == 0) | self.artefacts | self.foreign

    @cached_property
    def residual(self) -> np.ndarray:
        """The image less the foreground. A masked pixel holds what the model and its surroundings suggest."""
        left = self.image - self.foreground.light - self.arcs
        return self.arcs + np.where(self.mask, smoothed(left, self.stated * ~self.mask, 1.0)[0], left)

    @cached_property
    def roughness(self) -> np.ndarray:
        """The variance that dust, spiral arms and the PSF's errors add to light smoothed on the scale `_GRAIN`.

        Arcs only add light, so it is measured on each isophote from the places that are darker than the model.
        """
        galaxy, seen = abs(self.foreground.galaxy), ~self.mask
        left, weight = self.residual - self.arcs, self.stated * seen / self.noise.variance
        mean, variance = smoothed(left, weight, self._grain)
        if self.arcs.any():  # The fit itself frees the galaxy on larger scales, and the arcs' errors are not its own.
            mean, seen = mean - smoothed(left, weight, 4 * self._grain)[0], seen & (self.arcs < 1 + 0.15 * galaxy)
        zone = (2 * np.log(galaxy.clip(min=1))).astype(int)
        count, excess, floor, light = (
            np.bincount(zone[seen], values[seen], zone.max() + 1)
            for values in (1.0 * seen, 2 * mean.clip(max=0) ** 2, variance, galaxy**2)
        )
        chance = 1 + 4 * np.sqrt(4 * np.pi * self._grain**2 / (count + 1))
        share = (excess - chance * floor).clip(min=0) / (light + count + 1)
        return (np.interp(2 * np.log(galaxy.clip(min=1)), np.arange(len(share)) + 0.5, share) * galaxy**2).astype(
            np.float32
        )

    @cached_property
    def weight(self) -> np.ndarray:
        """The inverse variance of the whitened pixels, with the foreground's errors."""
        rough = self.roughness + (_NEIGHBOUR_ERROR * self.foreground.neighbours) ** 2
        errors = self.foreground.error(0) ** 2 + rough * (4 * np.pi * self._grain**2)
        return self.stated * ~self.mask / (self.noise.variance + self.stated * errors)

    @cached_property
    def seen(self) -> tuple[np.ndarray, np.ndarray]:
        """The brightness of `residual` on about the scale of the PSF, and its error."""
        mean, variance = smoothed(self.residual, self.weight, max(_SEEN / self.pixel_scale, 0.8))
        return mean, np.sqrt(variance)

    @property
    def _grain(self) -> float:
        return max(_GRAIN / self.pixel_scale, 1.0)

    def with_psf(self, psf: np.ndarray) -> Self:
        psf = psf / psf.sum()
        return replace(self, psf=psf, blur=Blur(psf, self.image.shape))

    def refitted(self, arcs: np.ndarray, tolerances: tuple[float, ...]) -> Self:
        """With the foreground fitted to what a model of the `arcs` leaves, and the noise map checked against that."""
        fitted = np.zeros_like(self.foreign)
        y, x = np.ogrid[: len(arcs), : arcs.shape[1]]
        for *place, size in self.neighbours + np.array([arcs.shape[1] - 1, len(arcs) - 1, 0]) / 2:
            fitted |= np.hypot(x - place[0], y - place[1]) < 2 * size
        weight = self.stated * ~(self.artefacts | (self.foreign & ~fitted)) / self.noise.variance
        foreground = self.foreground.fitted(self.image - arcs, weight, self.blur, tolerances, self.neighbours)
        stated, usable = self.stated, ~self.mask & (foreground.error(0) ** 2 * self.stated < 0.3)
        if arcs.any():
            stated = rebalanced(self.image - arcs - foreground.light, stated, usable)
        return replace(self, foreground=foreground, arcs=arcs, stated=stated)

    def pixels(self, factor: int, weight: np.ndarray) -> Pixels:
        """Whitened, in blocks of `factor`² pixels that start at the corner, on the observation's device."""
        total, flux = (blocks(plane, factor) for plane in (weight, weight * self.noise.whitened(self.residual)))
        # What a block of even brightness gives another is the PSF under a triangle.
        psf = np.pad(self.psf, 3 + factor + -(len(self.psf) // 2 + 3) % factor)
        triangle = 1 - abs(np.arange(1 - factor, factor)) / factor
        psf = ndimage.correlate(self.noise.whitened(psf), np.outer(triangle, triangle), mode="constant")[
            ::factor, ::factor
        ]
        padding = [(0, max(-side % 4, 16 - side)) for side in total.shape]
        centre = (self.foreground.centre - self.shift(factor)) / factor
        image, total = (np.pad(plane, padding) for plane in (flux / total.clip(min=1e-20), total))
        numbers = psf, self.pixel_scale * factor, self.noise.correlation, centre, self.unit, self.noise.scatter
        tensors = [
            torch.tensor(part, device=self.observation.image.device).float()[None] for part in (image, total, *numbers)
        ]
        return Pixels(tensors[0], tensors[1], flux.shape, *tensors[2:])

    def shift(self, factor: int) -> np.ndarray:
        """x and y of the middle of `pixels`, whose last blocks may reach beyond the window."""
        return -np.array(self.image.shape[::-1]) % factor / 2


def blocks(picture: np.ndarray, factor: int) -> np.ndarray:
    """Sums over `factor`² pixels."""
    for axis in (0, 1) if factor > 1 else ():
        picture = np.add.reduceat(picture, np.arange(0, picture.shape[axis], factor), axis)
    return picture


def _galaxy(
    image: np.ndarray, weight: np.ndarray, expected: np.ndarray, scale: float, present: bool, is_hint: bool
) -> tuple[np.ndarray, int]:
    """The centre of the lens galaxy, and `Foreground.sign`.

    A thin arc or a cosmic ray may outshine the galaxy, so this looks for the brightest disc, preferring `expected`.
    """
    y, x = np.indices(image.shape) - (np.array(image.shape)[:, None, None] - 1) / 2
    distance, seen = np.hypot(x - expected[0], y - expected[1]) * scale, weight > 0
    if not seen.any():
        return expected, 0
    image = image - np.median(image[seen])
    if not present:
        middle = seen & (distance < 0.25)
        significance = np.median((image * np.sqrt(weight))[middle]) * np.sqrt(middle.sum()) if middle.any() else 0
        return expected, int(np.sign(significance)) * (abs(significance) > 8)
    light = smoothed(image, seen.astype(np.float32), max(0.05 / scale, 0.7))[0]
    floor = ndimage.minimum_filter(light, 1 + 2 * round(0.15 / scale))
    best = (floor * np.exp(-0.5 * (distance / (0.2 if is_hint else 0.7)) ** 2)).argmax()
    near = np.hypot(x - x.flat[best], y - y.flat[best]) * scale < 0.25
    share = (light[near] / max(abs(light.flat[best]), 1e-3)).clip(1e-3, 3) ** 4
    return np.array([x[near] @ share, y[near] @ share]) / share.sum(), 1

"""From the planes of a cutout to arrays that are fit to analyse, and the checks that they belong together."""

import math
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import ndimage
from torch import Tensor

from simlens.lens_table.planes import Plane, Planes
from simlens.lens_table.sky import pixel_scale_of
from simlens.observing.psf_file import SCALE_KEYWORDS, oversampling, resampled_psf
from simlens.runtime.errors import InputError
from simlens.runtime.fits_images import Window
from simlens.runtime.settings import MAX_IMAGE_SIZE

_SIGMA_SPAN = 1e4
"""A sigma this many times above or below the sky's is a flag, not a measurement."""
_WEIGHT_SCATTER = 0.65, 3
"""The scatter, in stated sigmas, that a true inverse variance allows. Many a WHT is an exposure time instead."""
_MOST_SCATTER = 10
"""The same for other noise maps. They have no lower limit, since an image may be a model without noise."""
_LENS_RADIUS = 1.5
"""Arcsec. Most of a galaxy-scale lens lies within it."""
_REACH, _REACH_PIXELS = 8.0, 128
"""The least arcsec and pixels that are cut from a large image on each side of its lens."""
_CENTRED = 0.5
"""Arcsec from the middle of an image, within which every command finds a lens."""


@dataclass(frozen=True)
class Cutout:
    """An image and its sigma, with stand-ins in bad pixels and in a unit whose square fits float32."""

    image: np.ndarray
    sigma: np.ndarray
    mask: np.ndarray
    psf: Tensor
    unit: float
    """The file's flux per unit of `image`."""

    @classmethod
    def of(
        cls, planes: Planes, pixel_scale: float, lens_pixel: tuple[float, float] | None, einstein_radius: float | None
    ) -> Self:
        """Raise InputError where the planes cannot describe one image of a lens at `lens_pixel` or in the middle."""
        image, kind = planes.image.pixels, planes.noise_kind
        with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
            sigma = planes.noise.pixels ** {"sigma": 1, "variance": 0.5, "weight": -0.5}[kind]
        good = np.isfinite(image) & np.isfinite(sigma) & (sigma > 0)
        if good.any():
            sky = np.percentile(sigma[good], 1)  # Not the median: flags may cover most of the image.
            good &= (sigma > sky / _SIGMA_SPAN) & (sigma < sky * _SIGMA_SPAN)
            good &= np.abs(image) < sky * _SIGMA_SPAN**3
        if not good.any():
            place = "" if image.shape == planes.image.shape else " near lens_x_pixel and lens_y_pixel"
            raise InputError(
                f"no pixel{place} has both a finite value in {planes.image} and a positive {kind} in {planes.noise}."
            )
        typical = np.median(sigma[good])
        image, sigma, ignored = np.where(good, image, 0), np.where(good, sigma, typical), ~good

        rows, columns = np.arange(image.shape[0])[:, None], np.arange(image.shape[1])
        x, y = lens_pixel or ((image.shape[1] - 1) / 2, (image.shape[0] - 1) / 2)
        near = np.hypot(columns - x, rows - y) * pixel_scale < max(_LENS_RADIUS, einstein_radius or 0)
        for mask in planes.masks:
            ignored = ignored | _excluded(mask)
            if ignored.all():
                raise InputError(f"{mask} excludes every usable pixel. In a mask, 0 keeps a pixel.")
            _check_lens_shows(mask, (image - np.median(image[~ignored])) / sigma, good & near, ignored)
        _check_noise(planes, np.where(ignored, np.nan, image), sigma)
        unit = 1.0 if 1e-6 < typical < 1e6 else 2.0 ** round(math.log2(typical))
        return cls(image / unit, sigma / unit, ignored, _psf(planes, pixel_scale), unit)


def window_about(
    lens_pixel: tuple[float, float], shape: tuple[int, int], pixel_scale: float, einstein_radius: float | None
) -> Window | None:
    """The part of an image of this `shape` that has the lens in its middle. None if the whole image will do."""
    reach = max(_REACH_PIXELS, math.ceil(max(_REACH, 3 * (einstein_radius or 0)) / pixel_scale))
    reach, (x, y), (height, width) = min(reach, MAX_IMAGE_SIZE // 2 - 1), lens_pixel, shape
    if max(shape) <= 2 * reach + 1 and math.dist((x, y), ((width - 1) / 2, (height - 1) / 2)) * pixel_scale < _CENTRED:
        return None

    def span(middle: int, side: int) -> range:
        half = min(reach, max(middle, side - 1 - middle))
        return range(middle - half, middle + half + 1)

    return span(round(y), height), span(round(x), width)


def _excluded(mask: Plane) -> np.ndarray:
    """The pixels that are not 0, unless all that marks them is the bit that Rubin's pipeline sets on any object."""
    bit = mask.header.get("MP_DETECTED")
    return ~np.isin(mask.pixels, [0, 2**bit] if bit in range(64) else [0])


def _check_lens_shows(mask: Plane, significance: np.ndarray, lens: np.ndarray, ignored: np.ndarray) -> None:
    """Refuse a mask over most of the pixels `lens`, or over all the light that stands out of the noise in the image."""
    hidden, shown = (
        3 * ndimage.uniform_filter(np.where(pixels, significance, 0), 3) > 5 for pixels in (lens & ignored, ~ignored)
    )
    if (lens & ignored).sum() > 0.8 * lens.sum() or (hidden.sum() >= 50 and not shown.any()):
        raise InputError(
            f"{mask} hides the lens. In a mask, 0 keeps a pixel and any other value excludes it: "
            "invert a mask in which 1 keeps, and clear any bit that only marks objects."
        )


def _check_noise(planes: Planes, image: np.ndarray, sigma: np.ndarray) -> None:
    """Refuse a noise map that is far from the scatter in `image`, which is NaN where masked."""
    pixels, blocks = _scatter(image, sigma, 1), _scatter(image, sigma, 3)
    if planes.noise_kind == "weight":
        # Drizzling lowers the scatter of single pixels, and that of blocks less. Extrapolating undoes it.
        wrong = blocks * max(1, blocks / pixels) < _WEIGHT_SCATTER[0] or pixels > _WEIGHT_SCATTER[1]
        advice = "A weight must be an inverse variance in the image's unit, and an exposure time is not one"
    else:
        wrong = pixels > _MOST_SCATTER or np.nanmax(np.abs(image) / sigma) < 1
        advice = f"It was read as a {planes.noise_kind} in the image's unit: check that, and the noise_kind column"
    if wrong and pixels > 0:
        raise InputError(f"the image scatters by {pixels:.2g} times the noise that {planes.noise} states. {advice}.")


def _scatter(image: np.ndarray, sigma: np.ndarray, side: int) -> float:
    """The scatter of blocks of `side`² pixels over what `sigma` predicts; NaN if too few are whole.

    It is measured from second differences along both axes, in which smooth light all but cancels.
    """
    stencil = np.repeat([1.0, -2, 1], side)
    flux, variance = image / sigma.max(), (sigma / sigma.max()) ** 2
    for axis in (0, 1):
        flux = ndimage.correlate1d(flux, stencil, axis, mode="constant", cval=np.nan)
        variance = ndimage.correlate1d(variance, stencil**2, axis)
    measured = np.abs(flux / np.sqrt(variance))[np.isfinite(flux) & (flux != 0)]
    return 1.4826 * float(np.median(measured)) if len(measured) >= 100 * side else math.nan


def _psf(planes: Planes, pixel_scale: float) -> Tensor:
    psf, header = planes.psf, planes.psf.header.copy()
    for keyword in SCALE_KEYWORDS:  # A value that came with a copy of the image's header says nothing of the PSF.
        if keyword in header and header[keyword] == planes.image.header.get(keyword):
            del header[keyword]
    factor = oversampling(header, pixel_scale, str(psf))
    if factor is None:
        with suppress(InputError):  # Programs leave all manner of placeholder WCS on a PSF.
            own = pixel_scale_of(psf.header, "")
            image = own and pixel_scale_of(planes.image.header, "")
            factor = image / own if own and image and 1 < image / own < 100 else None
    return resampled_psf(psf.pixels, factor or 1, str(psf))

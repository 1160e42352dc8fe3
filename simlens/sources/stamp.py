"""Turn a cutout of one galaxy into a stamp: denoised, tapered, centred and resampled."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from simlens.sources.denoise import denoise
from simlens.sources.library import STAMP_SIZE

CENTRE = (STAMP_SIZE - 1) / 2
# All light lies within this many stamp pixels of the centre, so a turned stamp loses none.
OUTER_RADIUS = CENTRE - 2
# The taper rises from 0 to 1 between these levels of the blurred footprint.
TAPER_LEVELS = (0.3, 0.98)
# In pixels of the input.
FADE_LENGTH = 3.0
PADDING = 6

_OFFSETS = np.arange(STAMP_SIZE) - CENTRE
_RADIUS = np.hypot(_OFFSETS[:, None], _OFFSETS)
_RINGS, _RING_OF_PIXEL = np.unique(_RADIUS.ravel(), return_inverse=True)


@dataclass(frozen=True)
class Cutout:
    """One galaxy as observed.

    image: [H, W] linear flux, with the sky subtracted.
    footprint: [H, W], true on the pixels that belong to this galaxy and not to the sky or a neighbour.
    noise: in the units of `image`, as `denoise.fine_noise` measures it.
    point_like_radius: the half-light radius, in pixels, below which an object shows only the PSF.
    position: (row, column) of its peak, if it was cut from a larger picture.
    checksum: identifies the stamp that it came from, whatever its file is called.
    """

    name: str
    image: np.ndarray
    footprint: np.ndarray
    noise: float
    point_like_radius: float = 1.5
    position: tuple[int, int] | None = None
    checksum: str = ""


@dataclass(frozen=True)
class Galaxy:
    """A finished stamp that has no split yet.

    half_light_radius: in stamp pixels.
    input_pixel: the width of a pixel of the cutout, in stamp pixels. It sets the finest real detail.
    position, checksum: as in its cutout.
    """

    name: str
    stamp: np.ndarray
    half_light_radius: float
    input_pixel: float
    position: tuple[int, int] | None
    checksum: str

    @property
    def size(self) -> float:
        """The half-light radius in pixels of the cutout."""
        return self.half_light_radius / self.input_pixel


def make_galaxy(cutout: Cutout) -> Galaxy | None:
    """The finished stamp, or None for a cutout that is empty or point-like."""
    footprint = np.pad(cutout.footprint, PADDING)
    image = np.pad(np.where(cutout.footprint, cutout.image, 0.0).astype(float), PADDING)
    outline = _outline(footprint, image)
    if outline is None:
        return None
    light = denoise(_continued(image, footprint), cutout.noise)

    # A first, generous view locates the tapered galaxy, and the second frames it.
    inside = np.argwhere(outline > TAPER_LEVELS[0])
    centre = (inside.min(axis=0) + inside.max(axis=0)) / 2
    step = (np.ptp(inside, axis=0).max() + 3) / STAMP_SIZE
    stamp = _tapered_view(light, outline, centre, step)
    if not stamp.any():
        return None
    centroid = np.array([stamp.sum(axis=1) @ _OFFSETS, stamp.sum(axis=0) @ _OFFSETS]) / stamp.sum()
    reach = np.hypot(_OFFSETS[:, None] - centroid[0], _OFFSETS - centroid[1])[stamp > 0].max()
    centre = centre + step * centroid
    step *= (reach + 0.5) / OUTER_RADIUS
    stamp = _tapered_view(light, outline, centre, step) * (_RADIUS <= OUTER_RADIUS)
    stamp /= stamp.sum()

    radius = half_light_radius(stamp)
    if radius * step < cutout.point_like_radius:
        return None
    return Galaxy(cutout.name, stamp.astype(np.float32), radius, float(1 / step), cutout.position, cutout.checksum)


def half_light_radius(stamp: np.ndarray) -> float:
    """The radius, in stamp pixels, of the circle about the centre that holds half of the flux."""
    rings = np.bincount(_RING_OF_PIXEL, stamp.ravel())
    return float(np.interp(rings.sum() / 2, np.cumsum(rings) - rings / 2, _RINGS))


def resample(image: np.ndarray, centre: np.ndarray, step: float) -> np.ndarray:
    """A stamp-sized view about `centre` (row, column), with pixels `step` input pixels wide.

    Cubic splines interpolate. When shrinking, a Gaussian first removes the detail that would alias.
    """
    if step > 1:
        image = ndimage.gaussian_filter(image, 0.6 * np.sqrt(step**2 - 1), mode="constant")
    rows, columns = (
        _cubic_spline((middle + step * _OFFSETS)[:, None] - np.arange(length))
        for middle, length in zip(centre, image.shape, strict=True)
    )
    return rows @ ndimage.spline_filter(image, mode="grid-constant") @ columns.T


def _cubic_spline(distance: np.ndarray) -> np.ndarray:
    outer, inner = np.maximum(2 - np.abs(distance), 0), np.maximum(1 - np.abs(distance), 0)
    return (outer * outer * outer - 4 * inner * inner * inner) / 6


def _outline(footprint: np.ndarray, image: np.ndarray) -> np.ndarray | None:
    """The footprint's brightest connected part, without holes, blurred in proportion to its thickness."""
    parts, count = ndimage.label(ndimage.gaussian_filter(footprint.astype(float), 1.0) > 0.5)
    if count == 0:
        return None
    brightest = 1 + np.argmax(np.bincount(parts.ravel(), image.ravel())[1:])
    body = ndimage.binary_fill_holes(parts == brightest)
    thickness = ndimage.distance_transform_edt(body).max()
    # However thin the galaxy, its taper must span several pixels of the stamp.
    stamp_pixel = np.hypot(*np.ptp(np.argwhere(body), axis=0)) / STAMP_SIZE
    width = max(0.8, 0.3 * thickness, 2.5 * stamp_pixel)
    outline = ndimage.gaussian_filter(body.astype(float), width, mode="constant")
    return outline / outline.max()


def _continued(image: np.ndarray, footprint: np.ndarray) -> np.ndarray:
    """Let the light fade beyond the footprint, so that no step remains where the taper overhangs it."""
    distance, nearest = ndimage.distance_transform_edt(~footprint, return_indices=True)
    beyond = ndimage.gaussian_filter(image[tuple(nearest)], 1.0) * np.exp(-distance / FADE_LENGTH)
    return np.where(footprint, image, beyond)


def _tapered_view(light: np.ndarray, outline: np.ndarray, centre: np.ndarray, step: float) -> np.ndarray:
    low, high = TAPER_LEVELS
    rise = np.clip((resample(outline, centre, step) - low) / (high - low), 0, 1)
    return np.maximum(resample(light, centre, step), 0) * rise * rise * (3 - 2 * rise)

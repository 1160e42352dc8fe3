"""Unlensed light as a sum of elliptical Gaussians, none of them negative (Cappellari 2002).

Every size is offered in many shapes and turns, and the fit picks the few that it needs. That follows bulges, thin
discs and twists alike. Concentric Gaussians only ever fall outwards, so they cannot imitate a ring. Lengths are pixels.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy import fft, ndimage, optimize

_SAMPLING = 0.2
"""Pixels²: added to every variance, so that pixels can sample the narrowest Gaussian."""
_GALAXY_SHAPES = (
    *((1, 0), (0.72, 0), (0.5, 0), (0.3, 0), (0.15, 0)),
    *((0.72, 0.8), (0.72, -0.8), (0.72, np.pi / 2), (0.5, 0.35), (0.5, -0.35), (0.3, 0.15), (0.3, -0.15)),
)
"""Axis ratio, and radians from the galaxy's major axis."""
_NEIGHBOUR_SHAPES = ((1, 0), *((0.5, turn * np.pi / 4) for turn in range(4)))


@dataclass(frozen=True)
class Gaussians:
    """Fields are [n]."""

    x: np.ndarray
    y: np.ndarray
    major: np.ndarray
    minor: np.ndarray
    angle: np.ndarray
    flux: np.ndarray

    @classmethod
    def galaxy(cls, centre: np.ndarray, angle: float, largest: float) -> Self:
        """All that a lens galaxy may be made of."""
        return cls._offered(centre, np.geomspace(0.35, largest, 14), np.add(_GALAXY_SHAPES, (0, angle)))

    @classmethod
    def neighbour(cls, centre: np.ndarray, largest: float) -> Self:
        return cls._offered(centre, np.geomspace(0.5, largest, 5), np.array(_NEIGHBOUR_SHAPES))

    @classmethod
    def none(cls) -> Self:
        return cls(*np.zeros((6, 0)))

    @classmethod
    def _offered(cls, centre: np.ndarray, sizes: np.ndarray, shapes: np.ndarray) -> Self:
        major, (ratio, angle) = sizes.repeat(len(shapes)), np.tile(shapes.T, len(sizes))
        return cls(*np.broadcast_arrays(centre[0], centre[1], major, major * ratio, angle, 1.0))

    def __len__(self) -> int:
        return len(self.flux)

    def __add__(self, other: Self) -> Self:
        return type(self)(*map(np.append, vars(self).values(), vars(other).values()))

    def with_fluxes(self, flux: np.ndarray) -> Self:
        """Only those that have any."""
        return type(self)(*(values[flux != 0] for values in vars(replace(self, flux=flux)).values()))

    def at(self, x: np.ndarray, y: np.ndarray, blur: np.ndarray | float = 0.0) -> np.ndarray:
        """[n, N]: the brightness of each at places [N], after a round blur of the variance `blur`."""
        centre_x, centre_y, major, minor, angle, flux = (
            values.astype(np.float32)[:, None] for values in vars(self).values()
        )
        across, up, cos, sin = (
            x.astype(np.float32) - centre_x,
            y.astype(np.float32) - centre_y,
            np.cos(angle),
            np.sin(angle),
        )
        long, short = (size**2 + np.float32(blur + _SAMPLING) for size in (major, minor))
        squared = (cos * across + sin * up) ** 2 / long + (cos * up - sin * across) ** 2 / short
        return np.exp(-0.5 * squared.clip(max=50)) * (flux / (2 * np.pi) / np.sqrt(long * short))

    def picture(self, shape: tuple[int, ...]) -> np.ndarray:
        """Their sum on pixels about the middle of an image, before the PSF."""
        picture = np.zeros(shape, np.float32)
        rows, columns = (np.arange(side, dtype=np.float32) - (side - 1) / 2 for side in shape)
        for x, y, major, minor, angle, flux in np.array(list(vars(self).values())).T.tolist():
            long, short, cos, sin = major**2 + _SAMPLING, minor**2 + _SAMPLING, np.cos(angle), np.sin(angle)
            xx, yy, xy = long * cos**2 + short * sin**2, long * sin**2 + short * cos**2, (long - short) * cos * sin
            window = tuple(
                slice(*axis.searchsorted([middle - 5 * variance**0.5, middle + 5 * variance**0.5]))
                for axis, middle, variance in ((rows, y, yy), (columns, x, xx))
            )
            up, across, area = rows[window[0], None] - y, columns[window[1]] - x, long * short
            exponent = (float(xy / area) * across - float(xx / area / 2) * up) * up - float(yy / area / 2) * across**2
            picture[window] += np.exp(exponent.clip(min=-25)) * (flux / (2 * np.pi * area**0.5))
        return picture


class Blur:
    """A PSF, exactly for pictures and as a few round Gaussians for the fit's design."""

    def __init__(self, psf: np.ndarray, shape: tuple[int, ...]) -> None:
        self._half = len(psf) // 2
        self._size = [fft.next_fast_len(side + 2 * self._half, real=True) for side in shape]
        self._spectrum = fft.rfft2(psf.astype(np.float32), self._size)
        squared = ((np.indices(psf.shape) - self._half) ** 2).sum(0).ravel()
        core = 1 / (2 * np.pi * psf.max())
        variances = core * np.array([0.6, 3, 30])
        shapes = np.exp(-squared[:, None] / (2 * variances)) / (2 * np.pi * variances)
        weight = 1 / np.sqrt(psf.ravel().clip(min=0) + 0.003 * psf.max())
        shares = optimize.nnls(shapes * weight[:, None], psf.ravel() * weight)[0]
        self.parts = list(zip((shares / shares.sum()).tolist(), variances.tolist(), strict=True))

    def __call__(self, picture: np.ndarray) -> np.ndarray:
        """Light goes on beyond the frame, so it spills in as well as out."""
        spectrum = fft.rfft2(np.pad(picture, self._half, "edge"), self._size) * self._spectrum
        return fft.irfft2(spectrum, self._size)[2 * self._half :, 2 * self._half :][: len(picture), : picture.shape[1]]


def smoothed(values: np.ndarray, weight: np.ndarray, width: float) -> tuple[np.ndarray, np.ndarray]:
    """The weighted mean of `values` within a Gaussian of `width`, and its variance if 1 / `weight` is theirs."""
    flux, total = (
        ndimage.gaussian_filter(plane, width, mode="constant", truncate=3) for plane in (values * weight, weight)
    )
    total = total + 1e-3 * weight.max()
    return flux / total, 1 / (total * 4 * np.pi * width**2)

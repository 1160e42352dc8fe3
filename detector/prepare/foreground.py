"""The light in front of the source: the lens galaxy, its neighbours and the sky, in units of the sky noise."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy import linalg, ndimage, optimize

from detector.prepare.gaussians import Blur, Gaussians, smoothed

BLIND = (0.3, 0.1, 0.04, 0.02, 0.01, 0.005)
"""For each round of a first fit, the fractional error of the model below which nothing counts as an arc."""
_SINGLE = 11
"""Pixels from a centre within which each is a bin. Bins double in side wherever that distance does."""
_CORE, _CORE_ERROR, _NEIGHBOUR_ERROR = 2.0, 0.1, 0.1
"""Within so many pixels of the centre, errors of the PSF spoil the galaxy's model by this fraction."""


@dataclass(frozen=True)
class Foreground:
    """Places are in pixels from the middle of the image."""

    centre: np.ndarray
    angle: float
    sign: int
    """1 for a galaxy, 0 for none, and −1 for the hollow that too generous a subtraction leaves."""
    gaussians: Gaussians
    galaxy: np.ndarray
    """Pictures are after the PSF."""
    neighbours: np.ndarray
    sky: np.ndarray

    @classmethod
    def starting(cls, image: np.ndarray, weight: np.ndarray, centre: np.ndarray, sign: int, scale: float) -> Self:
        """With the major axis of the faintest light that lies on both sides of `centre`, for pixels of `scale`″."""
        angles, radii = np.arange(36) * np.pi / 18, np.linspace(0.2, 1.6, 12)[:, None] / scale
        places = complex(*centre + (np.array(image.shape[::-1]) - 1) / 2) + radii * np.exp(1j * angles)
        light = ndimage.map_coordinates(smoothed(sign * image, weight, 1.5)[0], [places.imag, places.real], order=1)
        folded = np.arcsinh(np.minimum(*np.split(light, 2, 1)))
        angle, empty = np.angle((folded * np.exp(2j * angles[:18])).sum()) / 2, np.zeros_like(image)
        return cls(centre, float(angle), sign, Gaussians.none(), empty, empty, empty)

    @property
    def light(self) -> np.ndarray:
        return self.galaxy + self.neighbours + self.sky

    @property
    def offsets(self) -> tuple[np.ndarray, np.ndarray]:
        """x [W] and y [H, 1] of the pixels from the centre."""
        y, x = (np.arange(side, dtype=np.float32) - (side - 1) / 2 for side in self.sky.shape)
        return x - float(self.centre[0]), y[:, None] - float(self.centre[1])

    def error(self, floor: float) -> np.ndarray:
        """By how much a pixel may differ from the model without being lensed light."""
        x, y = self.offsets
        return abs(self.galaxy) * (floor + _CORE_ERROR / (1 + (x**2 + y**2) / _CORE**2) ** 1.5)

    def fitted(
        self, image: np.ndarray, weight: np.ndarray, blur: Blur, tolerances: tuple[float, ...], neighbours: np.ndarray
    ) -> Self:
        """After a round for each of `tolerances`. `neighbours` [n, 3] are x, y and the largest size of each.

        Arcs only ever add light, so each round drops what stood above the last one's model.
        """
        fit, bins, others, approximate = self, _Bins(self, neighbours), Gaussians.none(), self.gaussians
        for *place, size in neighbours:
            others += Gaussians.neighbour(np.array(place), size)
        for tolerance in tolerances:
            is_first = not (fit.galaxy.any() or fit.sky.any())
            level = abs(smoothed(image, weight, 1.0)[0]) if is_first else abs(fit.galaxy)
            inliers = weight if is_first else weight * fit._inliers(image, weight, tolerance, neighbours)
            total, x, y, spread = bins.moments(inliers)

            def mean(picture: np.ndarray, inliers: np.ndarray = inliers, total: np.ndarray = total) -> np.ndarray:
                return bins.sums(picture * inliers) / total

            def seen(some: Gaussians, x: np.ndarray = x, y: np.ndarray = y, spread: np.ndarray = spread) -> np.ndarray:
                return sum(share * some.at(x, y, spread + variance) for share, variance in blur.parts)  # type: ignore[return-value]

            own = Gaussians.galaxy(fit.centre, fit.angle, 0.45 * max(image.shape)) if fit.sign else Gaussians.none()
            design = seen(replace(own, flux=own.flux * fit.sign) + others)
            # The design only approximates the PSF, so the data lose what the last model showed that to miss.
            exact = fit.galaxy + (fit.neighbours if len(approximate) > len(fit.gaussians) else 0)
            data = mean(image - exact) + seen(approximate).sum(0)
            across, up = fit.offsets
            d_up, d_across = np.gradient(fit.galaxy)
            planes = [np.ones_like(x), x / max(image.shape), y / max(image.shape)]
            moves = [-mean(d_across), -mean(d_up), 0.1 * mean(up * d_across - across * d_up)]
            error = mean(replace(fit, galaxy=level).error(tolerance) + _NEIGHBOUR_ERROR * fit.neighbours)
            sky_width = 3 + abs(float(np.percentile(image[weight > 0], 10)))
            free = np.array([sky_width * planes[0], 2 * planes[1], 2 * planes[2], *moves])
            flux, (level, tilt_x, tilt_y, *shift, turn) = _solved(
                design, free, data, _combined(total, inliers, weight, bins, error)
            )
            sky = sky_width * level + 2 * (tilt_x * (across + fit.centre[0]) + tilt_y * (up + fit.centre[1])) / max(
                image.shape
            )
            shift, turn = np.clip(shift, -1, 1), float(np.clip(0.1 * turn, -0.15, 0.15))
            own = replace(own, x=own.x + shift[0], y=own.y + shift[1], angle=own.angle + turn)
            own, near = own.with_fluxes(flux[: len(own)] * fit.sign), others.with_fluxes(flux[len(own) :])
            pictures = (blur(some.picture(image.shape)) if len(some) else np.zeros_like(image) for some in (own, near))
            fit = type(self)(fit.centre + shift, fit.angle + turn, fit.sign, own, *pictures, sky.astype(np.float32))
            approximate = own + near
        return fit

    def _inliers(self, image: np.ndarray, weight: np.ndarray, tolerance: float, neighbours: np.ndarray) -> np.ndarray:
        residual, error = image - self.light, self.error(tolerance) + _NEIGHBOUR_ERROR * 3 * self.neighbours
        mean, variance = smoothed(residual, weight, 2.0)
        wide, single = mean / np.sqrt(variance + error**2), residual * np.sqrt(weight / (1 + weight * error**2))
        above = np.square(np.square(wide.clip(min=0) / 2.5))
        kept = 1 / (1 + above + np.square(np.square(single / 5)) + np.square(wide / 8))
        across, up = self.offsets
        for x, y, size in neighbours:
            kept[np.hypot(across + self.centre[0] - x, up + self.centre[1] - y) < size] = 1
        return kept


def _combined(
    total: np.ndarray, inliers: np.ndarray, weight: np.ndarray, bins: "_Bins", error: np.ndarray
) -> np.ndarray:
    """Each bin's weight: that of its noise and the model's error, times the share of it that is no arc."""
    whole = bins.sums(weight) + 1e-6
    return total / whole / (1 / whole + error**2)


class _Bins:
    """Squares of pixels that grow with the distance from the nearest galaxy."""

    def __init__(self, fit: Foreground, neighbours: np.ndarray) -> None:
        across, up = fit.offsets
        self._x, self._y = np.broadcast_arrays(across + fit.centre[0], up + fit.centre[1])
        distance = np.hypot(across, up)
        for x, y, _ in neighbours:
            distance = np.minimum(distance, 3 * np.hypot(self._x - x, self._y - y))
        level, (row, column) = (
            np.log2(distance.clip(min=1) * 2 / _SINGLE).clip(0, 4).astype(int),
            np.indices(distance.shape),
        )
        key = (((row >> level << level) * distance.shape[1] + (column >> level << level)) * 5 + level).ravel()
        self._index = (np.bincount(key) > 0).cumsum()[key] - 1

    def sums(self, picture: np.ndarray) -> np.ndarray:
        return np.bincount(self._index, picture.ravel())

    def moments(self, weight: np.ndarray) -> tuple[np.ndarray, ...]:
        """The total weight of each, its mean x and y, and its variance along either."""
        total = self.sums(weight) + 1e-12
        x, y, squared = (self.sums(weight * value) / total for value in (self._x, self._y, self._x**2 + self._y**2))
        return total, x, y, (squared - x**2 - y**2).clip(min=0) / 2


def _solved(
    positive: np.ndarray, free: np.ndarray, data: np.ndarray, weight: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Least squares for amplitudes of the rows `positive`, none negative, and of `free`, each with a unit prior."""
    rows = np.vstack([free, positive, data]) * np.sqrt(weight)
    gram, count = rows @ rows.T, len(free)
    norm = np.sqrt(gram.diagonal() + 1e-12)
    norm[:count] = 1
    gram = gram / np.outer(norm, norm) + np.diag(np.where(np.arange(len(gram)) < count, 1, 1e-9))
    factor = linalg.cholesky(gram, check_finite=False)
    amplitudes = np.zeros(0)
    if len(positive):
        amplitudes = optimize.nnls(factor[count:-1, count:-1], factor[count:-1, -1], maxiter=30 * len(gram))[0]
    others = linalg.solve_triangular(factor[:count, :count], factor[:count, -1] - factor[:count, count:-1] @ amplitudes)
    return amplitudes * norm[-1] / norm[count:-1], others * norm[-1]

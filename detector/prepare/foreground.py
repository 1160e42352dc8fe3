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
"""Within so many pixels of the centre, the PSF's errors spoil the galaxy's model by the second fraction. The third is
that of any neighbour's."""
_TURN = 0.1
"""Radians: the prior width of one round's turn of the galaxy."""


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
        fit, bins, near = self, _Bins(self, neighbours), Gaussians.none()
        offered = sum((Gaussians.neighbour(np.array(place), size) for *place, size in neighbours), near)
        for tolerance in tolerances:
            if fit.galaxy.any() or fit.sky.any():
                kept, level = fit._inliers(image, weight, tolerance, neighbours), fit.galaxy
            else:
                kept, level = np.ones_like(weight), smoothed(image, weight, 1.0)[0]
            error = replace(fit, galaxy=level).error(tolerance) + _NEIGHBOUR_ERROR * fit.neighbours
            fit, near = fit._improved(image, _Binned(bins, weight, kept, blur), error, offered, near)
        return fit

    def _improved(
        self, image: np.ndarray, binned: "_Binned", error: np.ndarray, offered: Gaussians, near: Gaussians
    ) -> tuple[Self, Gaussians]:
        """After one linear solve, and with those of the `offered` neighbours' Gaussians that replace `near`."""
        side, (across, up), (d_up, d_across) = max(image.shape), self.offsets, np.gradient(self.galaxy)
        own = Gaussians.galaxy(self.centre, self.angle, 0.45 * side) if self.sign else Gaussians.none()
        design = binned.light(replace(own, flux=own.flux * self.sign) + offered)
        # The design only approximates the PSF, so the data lose what the last model showed that to miss.
        exact = self.galaxy + (self.neighbours if len(near) else 0)
        data = binned.mean(image - exact) + binned.light(self.gaussians + near).sum(0)
        sky_width = 3 + abs(float(np.percentile(image[binned.weight > 0], 10)))
        skies = np.broadcast_arrays(sky_width, 2 * (across + self.centre[0]) / side, 2 * (up + self.centre[1]) / side)
        moves = -d_across, -d_up, _TURN * (up * d_across - across * d_up)
        free = np.array([binned.mean(picture) for picture in (*skies, *moves)])
        flux, values = _solved(design, free, data, binned.weights(error))

        shift, turn = values[3:5].clip(-1, 1), _TURN * float(values[5].clip(-1.5, 1.5))
        own = replace(own, x=own.x + shift[0], y=own.y + shift[1], angle=own.angle + turn)
        own, near = own.with_fluxes(flux[: len(own)] * self.sign), offered.with_fluxes(flux[len(own) :])
        galaxy, others = (binned.blur(one.picture(image.shape)) if len(one) else 0 * image for one in (own, near))
        sky = np.tensordot(values[:3], skies, 1).astype(np.float32)
        return type(self)(self.centre + shift, self.angle + turn, self.sign, own, galaxy, others, sky), near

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


class _Bins:
    """Squares of pixels that grow with the distance from the nearest galaxy."""

    def __init__(self, fit: Foreground, neighbours: np.ndarray) -> None:
        across, up = fit.offsets
        self.x, self.y = np.broadcast_arrays(across + fit.centre[0], up + fit.centre[1])
        distance = np.hypot(across, up)
        for x, y, _ in neighbours:
            distance = np.minimum(distance, 3 * np.hypot(self.x - x, self.y - y))
        level, (row, column) = (
            np.log2(distance.clip(min=1) * 2 / _SINGLE).clip(0, 4).astype(int),
            np.indices(distance.shape),
        )
        key = (((row >> level << level) * distance.shape[1] + (column >> level << level)) * 5 + level).ravel()
        self._index = (np.bincount(key) > 0).cumsum()[key] - 1

    def sums(self, picture: np.ndarray) -> np.ndarray:
        return np.bincount(self._index, picture.ravel())


class _Binned:
    """Means over the bins, for one round. `kept` is each pixel's share that is taken for no arc."""

    def __init__(self, bins: _Bins, weight: np.ndarray, kept: np.ndarray, blur: Blur) -> None:
        self.weight, self.blur, self._bins, self._used = weight, blur, bins, weight * kept
        self._total = bins.sums(self._used) + 1e-12
        self._x, self._y = self.mean(bins.x), self.mean(bins.y)
        self._spread = (self.mean(bins.x**2 + bins.y**2) - self._x**2 - self._y**2).clip(min=0) / 2

    def mean(self, picture: np.ndarray) -> np.ndarray:
        return self._bins.sums(picture * self._used) / self._total

    def light(self, some: Gaussians) -> np.ndarray:
        """[n, bins] of each, after the PSF."""
        parts = [share * some.at(self._x, self._y, self._spread + variance) for share, variance in self.blur.parts]
        return np.sum(parts, 0)

    def weights(self, error: np.ndarray) -> np.ndarray:
        """Those of the noise and of a model's `error`, times the share that is kept."""
        whole = self._bins.sums(self.weight) + 1e-6
        return self._total / whole / (1 / whole + self.mean(error) ** 2)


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

"""Rough lenses, found without fitting: those under which the most light has a partner of the same brightness.

An isothermal lens pairs places in the same way whatever its size and turn. So a few tables serve for thousands of
lenses, and each costs one look-up in the image. Unlensed light only costs a little, whichever lens is tried.
"""

from functools import cache

import numpy as np
from scipy import ndimage

_RINGS, _SECTORS = np.arange(0.14, 2.05, 0.07), 72
"""In Einstein radii."""
_ANGLES = np.arange(_SECTORS) * (2 * np.pi / _SECTORS)
RADII = np.geomspace(0.38, 3.2, 49)
"""Arcsec."""
_SHAPES = ((0.0, 1), (0.025, 6), (0.05, 9), (0.085, 12))
"""The potential's ellipticity, and in how many directions it is tried."""
_MISS = 1.3
"""The cost of light without a partner, against the gain of light with one."""
_GLOW = 0.35
"""Arcsec. Light that is smoother than this says little about the lens, and may be the galaxy's."""
ELLIPTICITIES = np.concatenate([3 * size * np.exp(2j * np.pi * np.arange(turns) / turns) for size, turns in _SHAPES])
"""Of the mass, for each shape: (1 − q)/(1 + q) exp(2iφ)."""


def without_glow(light: np.ndarray, pixel_scale: float) -> np.ndarray:
    return light - 0.8 * ndimage.gaussian_filter(light.clip(min=0), _GLOW / pixel_scale, truncate=2.5)


def pair_scores(light: np.ndarray, error: np.ndarray, centre: complex, radii: np.ndarray, every: int = 1) -> np.ndarray:
    """[radii, shapes] for `light` and its `error`, about the 0-based pixel `centre`. `radii` are in pixels."""
    places = centre + radii[:, None, None] * _RINGS[:, None] * np.exp(1j * _ANGLES)
    planes = (light, 0), (error, 3 * np.median(error))
    value, sigma = (ndimage.map_coordinates(one, [places.imag, places.real], order=1, cval=off) for one, off in planes)
    value = value.clip(min=0)
    around = ndimage.maximum_filter(value, (1, 3, 3), mode=("nearest", "nearest", "wrap"))
    value, sigma, around = (plane.reshape(len(radii), -1) for plane in (value, sigma, around))
    radius, cell = np.nonzero(value > 2 * sigma)
    partner, share, dimming = (table[::every, cell] for table in _tables())
    own, noise = value[radius, cell], sigma[radius, cell]
    other, other_noise = around[radius, partner], sigma[radius, partner]
    common = np.minimum(own / noise, np.minimum(own, other) / other_noise)
    match = np.log1p((common - 2).clip(min=0) ** 2 / 2)
    lack = (0.5 * dimming * (own - noise) - other) / np.sqrt(other_noise**2 + (0.1 * own) ** 2)
    gains = share * (match - _MISS * np.log1p(lack.clip(min=0) ** 2))
    return np.stack([np.bincount(radius, row, len(radii)) for row in gains], 1) * radii[:, None]


@cache
def _tables() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """[shapes, places]: each place's opposite image, the area of the smaller of the two, and how the PSF dims it."""
    tables = []
    for size, turns in _SHAPES:
        # The potential is r f(φ), so that an image at φ has β · ê_φ = −f′ and r = β · ê_r + f.
        directions = np.exp(1j * _ANGLES)
        deflection = 1 - size * np.cos(2 * _ANGLES) + 2j * size * np.sin(2 * _ANGLES)
        source = (_RINGS[:, None] - deflection) * directions
        images = source[..., None] / directions + deflection
        turn = abs(np.angle(directions / directions[:, None]))
        crosses = (images.imag * np.roll(images.imag, -1, 2) <= 0) | (abs(images.imag) < 0.005)
        best = np.where(crosses & (images.real > _RINGS[0]), turn, 0)
        sector, exists = best.argmax(2), best.max(2) > 1
        reach = np.take_along_axis(images.real, sector[..., None], 2)[..., 0].clip(_RINGS[0], _RINGS[-1])
        ring, ratio = (
            np.rint((reach - _RINGS[0]) / (_RINGS[1] - _RINGS[0])).astype(int),
            np.minimum(1, reach / _RINGS[:, None]),
        )
        area = exists * ratio * _RINGS[:, None] * (_RINGS[1] - _RINGS[0]) * _ANGLES[1]
        for shift in np.arange(turns) * _SECTORS // 2 // turns:
            planes = (
                ring * _SECTORS + (sector + shift) % _SECTORS,
                area.astype(np.float32),
                np.sqrt(ratio, dtype=np.float32),
            )
            tables.append([np.roll(plane, shift, 1).ravel() for plane in planes])
    return tuple(map(np.array, zip(*tables, strict=True)))  # type: ignore[return-value]

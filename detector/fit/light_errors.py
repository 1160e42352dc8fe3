"""The ways in which a band's foreground may be wrong. The fit solves for them together with the source.

Each is a picture of 1σ. They come in groups, and the evidence scales each group but the first.
"""

import numpy as np
from scipy import ndimage

from detector.prepare.band import Band

_ZONES = np.linspace(np.log(0.16), np.log(2.0), 6)
"""ln r / θ_E of the middles of the rings in which the galaxy's shape is free."""
_ORDERS = ((0, 2), (4, 6), (1, 3))
"""Of the angle, in the groups of profile, discs and lopsidedness."""
_BROAD = 8
GROUPS = np.repeat(range(4), [_BROAD, 3 * len(_ZONES), 4 * len(_ZONES), 4 * len(_ZONES)])
START = np.array([1, 0.01, 0.005, 0.005])
"""The groups' scales before the evidence has spoken."""
LIMITS = np.array([[1, 0.002, 0.0005, 0.0005], [1, 0.2, 0.1, 0.1]])
SKY, GALAXY = slice(4), slice(4, None)
"""Those that change the sky and the neighbours, and those that change the galaxy."""


def foreground_errors(band: Band, x: np.ndarray, y: np.ndarray, radius: float) -> np.ndarray:
    """[V, n] at pixels x and y [n] from the middle of the window, for a ring of `radius` pixels."""
    foreground = band.foreground
    galaxy, neighbours = (sampled(plane, x, y) for plane in (abs(foreground.galaxy), foreground.neighbours))
    offset = ((x - foreground.centre[0] + 1j * (y - foreground.centre[1])) / radius).astype(np.complex64)
    if foreground.sign != 1:  # What a subtraction leaves is about as concentrated as a galaxy.
        galaxy = np.maximum(galaxy, 30 * (1 + abs(offset) ** 2 / 0.15**2) ** -0.85)
    log_radius, turn = np.log(abs(offset) ** 2 + 0.01) / 2, offset / (abs(offset) + 1e-6)
    zones = galaxy * np.exp(-0.5 * ((log_radius - _ZONES[:, None].astype(np.float32)) / 0.35) ** 2)
    rows = [np.full_like(galaxy, 0.2), 0.1 * offset.real, 0.1 * offset.imag, 0.1 * neighbours]
    rows += [0.03 * galaxy * shape for shape in (1, log_radius, (turn**2).real, (turn**2).imag)]
    for order in np.ravel(_ORDERS).tolist():
        wave = turn**order
        rows += [*(zones * wave.real), *(zones * wave.imag)] if order else [*zones]
    return np.array(rows, np.float32)


def sampled(picture: np.ndarray, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """At pixels from its middle."""
    places = [y + (len(picture) - 1) / 2, x + (picture.shape[1] - 1) / 2]
    return ndimage.map_coordinates(picture, places, order=1, mode="nearest")

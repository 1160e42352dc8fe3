"""The rough lenses that a band suggests."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from detector.fit import pairing
from detector.fit.view import View

_TYPICAL, _SPREAD = 1.1, 0.7
"""Of Einstein radii: arcsec, and the width in ln by which unusual ones are disfavoured."""
_APART = 5
"""Steps of `pairing.RADII` between rings that count as different."""


@dataclass(frozen=True)
class Ring:
    """A rough lens, in the frame."""

    centre: complex
    radius: float
    score: float
    """About the log odds that its pairs of images are no accident."""
    shapes: np.ndarray
    """Complex ellipticities, the likeliest first."""
    profile: tuple[np.ndarray, np.ndarray]
    """All the radii that were tried about this centre, and the score of each."""

    def score_at(self, radius: float) -> float:
        """The best within a few per cent of `radius`."""
        return float(np.interp(radius * np.array([0.97, 1, 1.04, 1.08]), *self.profile).max())


def rings_in(view: View, centres: Sequence[complex], radius: float | None = None) -> list[Ring]:
    """Those worth fitting, best first, about the best of `centres`. A `radius`, in arcsec, is trusted to an eighth."""
    band, radii = view.band, pairing.RADII if radius is None else radius * np.geomspace(0.88, 1.14, 7)
    light, error = pairing.without_glow(band.seen[0], band.pixel_scale), band.seen[1]
    prior, pixels = np.exp(-0.5 * (np.log(radii / _TYPICAL) / _SPREAD) ** 2), radii / band.pixel_scale

    def scored(centre: complex, every: int = 1) -> np.ndarray:
        pixel = complex(view.from_frame(np.array(centre))) + complex(light.shape[1] - 1, len(light) - 1) / 2
        return pairing.pair_scores(light, error, pixel, pixels, every) * prior[:, None] * band.pixel_scale / 0.03

    centre = centres[0] if len(centres) == 1 else max(centres, key=lambda one: scored(one, 5).max())
    scores = scored(centre)
    best = scores.max(1)
    peaks = np.flatnonzero(best == ndimage.maximum_filter1d(best, 2 * _APART + 1, mode="nearest"))
    chosen = sorted(peaks[best[peaks] > max(0.5, best.max() / 4 - 3)].tolist(), key=lambda index: -best[index])
    # An arc whose other image is too faint to see lies near the ring all the same.
    zone = pixels.searchsorted(abs(view.grid - centre).ravel() / view.pixel / 1.03)
    strength = np.bincount(zone, (light / error - 3).clip(0, 10).ravel(), len(radii) + 1)[:-1] * prior
    strength[0] = 0
    arc = int(ndimage.uniform_filter1d(strength, 3).argmax()) if radius is None else len(radii) // 2
    if best.max() < 15 and all(abs(arc - index) >= _APART for index in chosen):
        chosen.insert(1, arc)
    along, across = view.to_frame(np.array([1, 1j])) - view.to_frame(np.array(0j))
    shapes = (
        (pairing.ELLIPTICITIES.conj() if (across / along).imag < 0 else pairing.ELLIPTICITIES)
        * along
        / along.conjugate()
    )
    orders = np.argsort(-ndimage.maximum_filter1d(scores, 3, 0), 1)
    return [
        Ring(centre, pixels[i] * view.pixel, float(best[i]), shapes[orders[i]], (pixels * view.pixel, best))
        for i in chosen
    ]

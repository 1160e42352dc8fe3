"""Find how two sets of galaxies, cut from different pictures of one sky, are turned, flipped and scaled.

One small galaxy looks like many others, but all true pairs share one transformation, so they can vote on it.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from simlens.sources.polar import ANGLES, correlate, harmonics, normalised
from simlens.sources.stamp import CENTRE, Galaxy

# Pixels of the other set per pixel of the reference set.
SCALES = 1.08 ** np.arange(-2, 30)
# One galaxy's size on the sky in the other set over that in the reference, as bands and depths differ.
SIZE_RATIOS = (0.5, 1.4)
# How many of the largest galaxies, of the reference and of the other set, take part in the vote.
VOTERS = 60
CANDIDATES = 300
# The winning transformation needs this many times the vote of any unrelated one, and two voters.
WINNING_MARGIN = 1.8
# A pair whose correlation exceeds that of its mirror image and its half turn by this much is distinctive.
DISTINCTIVE = 0.15

_RADII = np.arange(1.0, 16.0)
_SHIFTS = 0.75 * (np.indices((5, 5)).reshape(2, -1).T - 2)
_NO_SHIFT = np.zeros((1, 2))
_GRID = np.indices((41, 41)) - 20.0


@dataclass(frozen=True)
class Alignment:
    """Takes the direction θ in the reference set to θ − angle in the other, or to angle − θ if flipped.

    angle: in steps of a full turn / `polar.ANGLES`.
    scale: pixels of the other set per pixel of the reference.
    size_ratio: a galaxy's typical half-light radius in the other set over that in the reference, in pixels.
    """

    flipped: bool
    angle: int
    scale: float
    size_ratio: float

    def inverse(self) -> "Alignment":
        """From the other set to the reference."""
        angle = self.angle if self.flipped else -self.angle % ANGLES
        return Alignment(self.flipped, angle, 1 / self.scale, 1 / self.size_ratio)

    def then(self, later: "Alignment") -> "Alignment":
        """From this reference to the other set of `later`, whose reference is this one's other set."""
        angle = (self.angle + (-later.angle if self.flipped else later.angle)) % ANGLES
        return Alignment(
            self.flipped != later.flipped, angle, self.scale * later.scale, self.size_ratio * later.size_ratio
        )


def find_alignment(reference: Sequence[Galaxy], other: Sequence[Galaxy]) -> Alignment | None:
    """The transformation that many pairs agree on, if there is one. `reference` has the coarser pixels."""
    voters = sorted(reference, key=lambda galaxy: -galaxy.size)[:VOTERS]
    candidates = sorted(other, key=lambda galaxy: -galaxy.size)[:CANDIDATES]
    voter_detail = [_detail(galaxy, 1.0, _SHIFTS) for galaxy in voters]
    ratios = size_ratios(voters, candidates)
    excess = np.zeros((len(SCALES), len(voters), 2, ANGLES))
    partner = np.zeros(excess.shape, dtype=int)
    for step, scale in enumerate(SCALES):
        plausible = (ratios > SIZE_RATIOS[0] * scale) & (ratios < SIZE_RATIOS[1] * scale)
        detail = {j: _detail(candidates[j], scale)[0] for j in np.flatnonzero(plausible.any(axis=0))}
        for i in np.flatnonzero(plausible.any(axis=1)):
            columns = np.flatnonzero(plausible[i])
            found = _excess(correlate(voter_detail[i], np.stack([detail[j] for j in columns])).max(axis=0))
            excess[step, i], partner[step, i] = found.max(axis=0), columns[found.argmax(axis=0)]

    votes = (excess.clip(min=0) ** 2).sum(axis=1)
    step, flip, angle = map(int, np.unravel_index(votes.argmax(), votes.shape))
    unrelated = votes.copy()
    unrelated[:, flip, (angle + np.arange(-4, 5)) % ANGLES] = 0
    sure = np.flatnonzero(excess[step, :, flip, angle] > DISTINCTIVE)
    if len(sure) < 2 or votes.max() < WINNING_MARGIN * unrelated.max():
        return None
    size_ratio = np.median(ratios[sure, partner[step, sure, flip, angle]])
    return Alignment(bool(flip), angle, float(SCALES[step]), float(size_ratio))


def aligned_correlation(
    reference: Sequence[Galaxy], other: Sequence[Galaxy], alignment: Alignment
) -> tuple[np.ndarray, np.ndarray]:
    """Each aligned pair's correlation [n, m], and its excess over the mirror image and the half turn."""
    detail = np.concatenate([_detail(galaxy, alignment.scale) for galaxy in other])
    at = (slice(None), int(alignment.flipped), alignment.angle)
    correlation, excess = np.zeros((2, len(reference), len(other)), dtype=np.float32)
    for i, galaxy in enumerate(reference):
        found = correlate(_detail(galaxy, 1.0, _SHIFTS), detail).max(axis=0)
        correlation[i], excess[i] = found[at], _excess(found)[at]
    return correlation, excess


def size_ratios(reference: Sequence[Galaxy], other: Sequence[Galaxy]) -> np.ndarray:
    """The half-light radius of each of `other` over that of each of `reference` [n, m], in input pixels."""
    return np.array([galaxy.size for galaxy in other]) / np.array([[galaxy.size] for galaxy in reference])


def _excess(correlation: np.ndarray) -> np.ndarray:
    """The part of a correlation [m, flip, angle] that any two smooth ellipses would not show."""
    half_turn = np.roll(correlation, ANGLES // 2, axis=2)
    return correlation - np.maximum(half_turn, correlation[:, ::-1].max(axis=2, keepdims=True))


def _detail(galaxy: Galaxy, scale: float, shifts: np.ndarray = _NO_SHIFT) -> np.ndarray:
    """Harmonics of the galaxy's clumps and arms, seen with pixels `scale` times as wide as its own.

    Contrast is local and evened out, so that neither a bright core nor an unknown stretch decides a match.
    """
    blurred = ndimage.gaussian_filter(galaxy.stamp, 0.75 * galaxy.input_pixel * np.sqrt(max(scale**2 - 1, 0)))
    view = ndimage.map_coordinates(blurred, CENTRE + galaxy.input_pixel * scale * _GRID, order=1)
    view /= max(view.max(), 1e-20)
    local = ndimage.gaussian_filter(view, 1.2)
    contrast = (view - local) * local / (local + 0.03) ** 2
    contrast -= ndimage.gaussian_filter(contrast, 1.2)
    contrast /= np.sqrt(ndimage.gaussian_filter(contrast**2, 2.0) + 0.1 * (contrast**2).max() + 1e-20)
    return normalised(harmonics(contrast, _RADII, shifts))

"""Match two mosaics by position, which identifies even galaxies that have no features."""

from collections.abc import Sequence
from itertools import combinations

import numpy as np
from scipy.spatial import KDTree

from simlens.sources.stamp import Galaxy

AGREEING_ANCHORS = 4
# In pixels of the coarser picture.
TOLERANCE = 4.0


def coincident(
    coarse: Sequence[Galaxy],
    fine: Sequence[Galaxy],
    flipped: bool,
    coarse_anchors: np.ndarray,
    fine_anchors: np.ndarray,
) -> list[tuple[int, int]]:
    """Pairs of indices that share a place on the sky, or none if the pictures cannot be registered.

    The anchors are likely pairs, most of which may be false. Any two fix a shift, a rotation and a scale;
    the choice that the most others agree with is refined by least squares.
    """
    if any(galaxy.position is None for galaxy in (*coarse, *fine)):
        return []
    target, source = (np.array([galaxy.position for galaxy in field]) @ [1j, 1] for field in (coarse, fine))
    design = np.stack([source.conj() if flipped else source, np.ones(len(source))], axis=1)
    anchor_design, anchor_target = design[fine_anchors], target[coarse_anchors]

    def agreeing(two: tuple[int, int]) -> np.ndarray:
        trial = np.linalg.lstsq(anchor_design[list(two)], anchor_target[list(two)])[0]
        return np.abs(anchor_design @ trial - anchor_target) < TOLERANCE

    def support(chosen: np.ndarray) -> int:
        return len(set(coarse_anchors[chosen]))

    best = max(map(agreeing, combinations(range(len(anchor_target)), 2)), key=support)
    if support(best) < AGREEING_ANCHORS:
        return []
    mapped = design @ np.linalg.lstsq(anchor_design[best], anchor_target[best])[0]
    near = KDTree(np.c_[mapped.real, mapped.imag]).query_ball_point(
        np.c_[target.real, target.imag], [TOLERANCE + galaxy.size for galaxy in coarse]
    )
    return [(i, j) for i, found in enumerate(near) for j in found]

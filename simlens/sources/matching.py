"""Group the pictures that may show the same galaxy. In doubt, group: a false match costs nothing."""

import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import permutations

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from simlens.sources.alignment import Alignment, aligned_correlation, find_alignment, size_ratios
from simlens.sources.copies import copies
from simlens.sources.positions import coincident
from simlens.sources.stamp import Galaxy

# Files with fewer stamps than this are pooled, as a folder with one file per galaxy must be.
SMALLEST_FIELD = 10
# What an aligned pair needs: a correlation, and sizes within this factor of the typical ratio.
LEAST_CORRELATION = 0.35
SIZE_TOLERANCE = 1.35
# Besides its likeliest counterpart, a galaxy joins any with this excess correlation.
SUGGESTIVE = 0.1
# How many of the most distinctive pairs try to fix positions.
ANCHORS = 24
# To keep the cost linear, every field is aligned with this many, by at most this many of its galaxies.
HUBS = 3
MOST_COMPARED = 600


def match_groups(galaxies: Sequence[Galaxy]) -> np.ndarray:
    """A group number for each galaxy [n]."""
    links = list(copies(galaxies))
    rows = _fields(galaxies)
    fields = [[galaxies[row] for row in field] for field in rows]
    for (first, second), alignment in _alignments(fields).items():
        pairs = _counterparts(fields[first], fields[second], alignment)
        links += [(rows[first][i], rows[second][j]) for i, j in pairs]
    graph = coo_array((np.ones(len(links)), np.array(links, int).reshape(-1, 2).T), (len(galaxies),) * 2)
    return connected_components(graph, directed=False)[1]


def _fields(galaxies: Sequence[Galaxy]) -> list[list[int]]:
    """The rows from each picture of the sky, largest galaxy first. Row 0's field leads, then the largest."""
    origins = defaultdict(list)
    for row, galaxy in sorted(enumerate(galaxies), key=lambda item: (-item[1].size, item[1].name)):
        origin = re.sub(r"/.*" if galaxy.position is None else r"\d+-\d+$", "", galaxy.name)
        origins[origin].append(row)
    fields = [rows for rows in origins.values() if len(rows) >= SMALLEST_FIELD]
    pooled = [row for rows in origins.values() if len(rows) < SMALLEST_FIELD for row in rows]
    return sorted(filter(None, [*fields, pooled]), key=lambda rows: (0 not in rows, -len(rows)))


def _alignments(fields: list[list[Galaxy]]) -> dict[tuple[int, int], Alignment]:
    """From the coarser to the finer of each two fields that align directly, or through a third."""
    found: dict[tuple[int, int], Alignment] = {}
    for pair in ((hub, other) for hub in range(HUBS) for other in range(hub + 1, len(fields))):
        for first, second in (pair, pair[::-1]):
            if alignment := find_alignment(fields[first], fields[second]):
                found[first, second], found[second, first] = alignment, alignment.inverse()
                break
    for middle, first, last in permutations(range(len(fields)), 3):
        if (first, middle) in found and (middle, last) in found:
            found.setdefault((first, last), found[first, middle].then(found[middle, last]))
    return {pair: alignment for pair, alignment in found.items() if (alignment.scale, pair) > (1, pair[::-1])}


def _counterparts(coarse: list[Galaxy], fine: list[Galaxy], alignment: Alignment) -> list[tuple[int, int]]:
    """Pairs of indices into two aligned fields: by position where both have them, or else by likeness."""
    correlation, excess = aligned_correlation(coarse[:MOST_COMPARED], fine, alignment)
    mismatch = np.abs(np.log(size_ratios(coarse[:MOST_COMPARED], fine) / alignment.size_ratio))
    plausible = (correlation > LEAST_CORRELATION) & (mismatch < np.log(SIZE_TOLERANCE))
    distinctive = np.unravel_index(np.argsort(-excess * plausible, axis=None)[:ANCHORS], excess.shape)
    if pairs := coincident(coarse, fine, alignment.flipped, *distinctive):
        return pairs
    # A smooth galaxy has no certain counterpart, so each of the smaller field joins its likeliest one.
    likeness = np.where(plausible, correlation + excess, -np.inf)
    likeliest = likeness == likeness.max(axis=int(len(coarse) < len(fine)), keepdims=True)
    return [(i, j) for i, j in np.argwhere(plausible & (likeliest | (excess > SUGGESTIVE)))]

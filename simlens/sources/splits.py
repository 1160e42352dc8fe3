"""Decide which galaxies are for training, validation and test, so that no galaxy is in two of them."""

import csv
import hashlib
from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import numpy as np

from simlens.runtime.storage import atomic
from simlens.sources.library import SPLITS, Split
from simlens.sources.stamp import Cutout, Galaxy

SPLIT_LIST = Path(__file__).with_name("splits.csv")
SHARES = np.array([0.65, 0.15, 0.20])


def listed_split(galaxy: Galaxy | Cutout) -> Split | None:
    """The split in the packaged list, which knows a FITS stamp by its pixels and a built-in one by name."""
    return _split_list().get(galaxy.checksum or galaxy.name)


def assign_splits(galaxies: Sequence[Galaxy]) -> list[Split]:
    """Listed galaxies keep their split. Others take the most guarded listed split in their match group.

    A group with no listed galaxy draws its split from a hash, so it does not depend on order or on a seed.
    """
    splits = {row: split for row, galaxy in enumerate(galaxies) if (split := listed_split(galaxy))}
    if len(splits) < len(galaxies):
        for group in _groups(galaxies):
            listed = [splits[row] for row in group if row in splits]
            draw = min(_hash(galaxies[row]) for row in group)
            drawn = SPLITS[np.searchsorted(100 * SHARES.cumsum()[:-1], draw % 100 + 0.5)]
            for row in group:
                splits.setdefault(row, max(listed, key=SPLITS.index, default=drawn))
    return [splits[row] for row in range(len(galaxies))]


def write_split_list(galaxies: Sequence[Galaxy], path: str | Path) -> None:
    """Match `galaxies` afresh and list them.

    A group keeps the most guarded split already listed for it, so that trained models stay valid. New groups
    are dealt out so that each origin has close to the right shares.
    """
    origins, origin = np.unique([galaxy.name.split("/")[0] for galaxy in galaxies], return_inverse=True)
    wanted = np.bincount(origin)[:, None] * SHARES
    dealt = np.zeros_like(wanted)
    groups = sorted(_groups(galaxies), key=lambda rows: (-len(rows), min(_hash(galaxies[r]) for r in rows)))
    lines = []
    for number, group in enumerate(groups):
        members = np.bincount(origin[group], minlength=len(origins))
        listed = [SPLITS.index(split) for row in group if (split := listed_split(galaxies[row]))]
        choice = max(listed, default=int(np.argmin(members @ ((dealt + members[:, None] / 2) / wanted))))
        dealt[:, choice] += members
        lines += [(galaxies[row].name, SPLITS[choice], number, galaxies[row].checksum) for row in group]
    with atomic(path) as scratch, scratch.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, lineterminator="\n").writerows([("name", "split", "group", "checksum"), *sorted(lines)])


@cache
def _split_list() -> dict[str, Split]:
    with SPLIT_LIST.open(newline="", encoding="utf-8") as file:
        return {row["checksum"] or row["name"]: SPLITS[SPLITS.index(row["split"])] for row in csv.DictReader(file)}


def _groups(galaxies: Sequence[Galaxy]) -> list[list[int]]:
    from simlens.sources.matching import match_groups  # The built-in library alone never needs it.

    groups = defaultdict(list)
    for row, group in enumerate(match_groups(galaxies)):
        groups[group].append(row)
    return list(groups.values())


def _hash(galaxy: Galaxy) -> int:
    """From the galaxy's pixels, or from its place in a mosaic, but never from the name of its file."""
    return int.from_bytes(hashlib.sha256((galaxy.checksum or galaxy.name.split("/")[-1]).encode()).digest())

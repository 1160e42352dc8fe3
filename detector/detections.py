"""What every detector can do and say. Stages use nothing else of one, so a user's own works wherever ours do."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, islice
from typing import Any, Self

import numpy as np

from detector.prepare.cutouts import Hints, PreparedCutouts, hints_of, identity_of, prepare
from simlens.dark_matter.subhaloes import HaloSettings
from simlens.lens_table import LensRow
from simlens.observing.observation import Observation
from simlens.runtime.errors import InputError
from simlens.runtime.results import Figure

OK = "ok"
"""The status of an image that has a verdict. Any other status is the reason why it has none."""
_PIXELS_PER_BATCH = 2**22


@dataclass(frozen=True)
class Detections:
    """One entry per image. Where `status` is not "ok", the numbers are NaN and `detected` is false."""

    score: np.ndarray
    """Higher where a subhalo is more likely."""
    detected: np.ndarray
    status: np.ndarray
    x_pixel: np.ndarray
    """Of the likeliest subhalo: 0-based, along the last array axis."""
    y_pixel: np.ndarray

    @classmethod
    def refused(cls, status: str) -> Self:
        """For one image that gets no verdict."""
        score, x, y = np.full((3, 1), np.nan)
        return cls(score, np.zeros(1, bool), np.array([status]), x, y)

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        """One after the other."""
        return cls(*map(np.concatenate, zip(*(vars(part).values() for part in parts), strict=True)))

    def __getitem__(self, rows: np.ndarray | slice) -> Self:
        return type(self)(*(column[rows] for column in vars(self).values()))

    def updated(self, rows: np.ndarray, new: Self) -> Self:
        """With the entries `rows` taken from `new`."""
        order = np.arange(len(self.score))
        order[rows] = len(order) + np.arange(len(rows))
        return self.join([self, new])[order]


class Detector(ABC):
    """Says of each image whether it holds a subhalo.

    Your own needs `__call__`, `threshold`, `false_positive_rate` and `fingerprint`. It may inherit from this class
    to change the rest. If all that you have is a function that gives scores, use `ScoreDetector`.
    """

    threshold: float
    """The score above which an image is a detection."""
    false_positive_rate: float
    """The share of smooth lenses that pass `threshold`."""
    fingerprint: str
    """A short text that changes whenever verdicts could. Results with different ones are never joined."""
    conditions: str | None = None
    """`ideal` or `real`, if the threshold was set on mocks of one kind."""
    multipoles: float = math.inf
    """The largest multipoles that it does not mistake for subhaloes."""
    takes_injections: bool = True
    """False if it is too slow for the thousands of verdicts that maps and trials need. It must then have `limits`."""

    @abstractmethod
    def __call__(self, observation: Observation) -> Detections:
        """The verdicts on a batch of images, just as they are."""

    @property
    def name(self) -> str:
        """What reports call it."""
        return type(self).__name__

    def judge_rows(self, table: Sequence[LensRow], rows: range) -> tuple[Detections, list[str]]:
        """The verdicts on `rows` of a lens table, once prepared, and their identities. A bad row gets the reason."""
        found, identities = dict[int, Detections](), dict[int, str]()

        def loaded() -> Iterator[tuple[int, Observation, Hints, tuple[int, int]]]:
            for i in rows:
                try:
                    image = table[i].read()
                    yield i, image.observation, hints_of(table[i], image), image.corner
                except InputError as error:
                    found[i] = Detections.refused(f"bad_input: {error}")

        for (_, height, width, *_), alike in groupby(loaded(), lambda one: (*one[1].image.shape, *one[1].psf.shape)):
            while batch := list(islice(alike, max(1, _PIXELS_PER_BATCH // (height * width)))):
                index, images, hints, corners = zip(*batch, strict=True)
                judged = self.judge_prepared(prepare(Observation.join(images), hints))
                left, top = np.array(corners, np.float32).T
                judged = replace(judged, x_pixel=judged.x_pixel + left, y_pixel=judged.y_pixel + top)
                found |= {i: judged[place : place + 1] for place, i in enumerate(index)}
                identities |= dict(zip(index, map(identity_of, images), strict=True))
        return Detections.join([found[i] for i in rows]), [identities.get(i, "") for i in rows]

    def judge_prepared(self, cutouts: PreparedCutouts) -> Detections:
        """With foreign light masked. The mask now and then takes a true image, so one that gets no score loses it."""
        found, changed = self(cutouts.masked), cutouts.foreign.flatten(1).any(1).cpu().numpy()
        again = np.flatnonzero(changed & (found.status != OK))
        return found.updated(again, self(cutouts.observation[again.tolist()])) if len(again) else found

    def predict(
        self, smooth: Observation, x: np.ndarray, y: np.ndarray, mass: np.ndarray, scale: np.ndarray
    ) -> np.ndarray | None:
        """A cheap guess at the significance [M, N] of each of M NFW haloes at each of N positions, which speeds maps.

        `smooth` holds several noisy images of one lens without subhaloes. `mass` is M_max / (π Σ_crit) in
        arcsec², and `scale`, `x` and `y` are in arcsec. Only the order of the results need be right.
        """
        return None

    def limits(self, smooth: Observation, haloes: HaloSettings, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """log10 of the lightest detectable mass at each place in one image; NaN where it does not search."""
        raise NotImplementedError(f"{self.name} takes no injections, so it needs a method limits().")

    def plot_candidates(self, candidates: Sequence[tuple[str, Observation]]) -> Figure | None:
        """A figure of why it fired on these titled images, or None."""
        return None

    def summary(self) -> dict[str, Any]:
        """What `summary.json` says of it."""
        names = "fingerprint", "conditions", "threshold", "false_positive_rate"
        return {"model": self.name} | {name: getattr(self, name) for name in names}


@dataclass
class _Plain(Detector):
    """Gives the defaults to an object that does not inherit them."""

    own: Any

    def __post_init__(self) -> None:
        self.threshold, self.false_positive_rate = float(self.own.threshold), float(self.own.false_positive_rate)
        self.fingerprint = str(self.own.fingerprint)

    @property
    def name(self) -> str:
        return type(self.own).__name__

    def __call__(self, observation: Observation) -> Detections:
        return self.own(observation)


def as_detector(candidate: Any) -> Detector:
    """`candidate`, checked, with every method of `Detector`."""
    needed = "__call__", "threshold", "false_positive_rate", "fingerprint"
    if missing := [name for name in needed if not hasattr(candidate, name)]:
        raise InputError(f"A detector needs {', '.join(missing)}. ScoreDetector makes one from a scoring function.")
    return candidate if isinstance(candidate, Detector) else _Plain(candidate)

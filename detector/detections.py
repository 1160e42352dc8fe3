"""What a detector says of a batch of images."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

OK = "ok"
"""The status of an image that has a verdict. Any other status is the reason why it has none."""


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

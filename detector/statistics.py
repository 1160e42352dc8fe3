"""What a batch of detections adds up to, counted as its shards stream past."""

import heapq
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from detector.detections import OK
from simlens.runtime.results import Figure
from simlens.runtime.shards import Arrays

_SCORES = np.linspace(-20, 40, 6001)
_LOG_MASSES = np.arange(7, 11.6, 0.5)
_CANDIDATES = 6


class DetectionStatistics:
    """Counts by status and score. Where shards give `heaviest`, the true mass of each image's largest subhalo
    or 0, it also measures the ROC curve and the completeness. An image with a status counts as a miss there.
    """

    def __init__(self) -> None:
        self.status: Counter[str] = Counter()
        self.detected = 0
        self.candidates: list[tuple[float, int]] = []
        """Score and row of the strongest detections."""
        self._scores = np.zeros((3, len(_SCORES) - 1), int)
        self._masses = np.zeros((2, len(_LOG_MASSES) - 1), int)

    def passing(self, shards: Iterable[Arrays]) -> Iterator[Arrays]:
        """Count each shard, and hand it on."""
        for shard in shards:
            score, found, scored = shard["score"], shard["detected"], shard["status"] == OK
            new = zip(score[found].tolist(), (self.status.total() + np.flatnonzero(found)).tolist(), strict=True)
            self.candidates = heapq.nlargest(_CANDIDATES, [*self.candidates, *new])
            self.status.update(str(status).partition(":")[0] for status in shard["status"])
            self.detected += int(found.sum())
            rank = np.where(scored, score, -np.inf).clip(_SCORES[0], _SCORES[-1])
            self._scores[0] += np.histogram(rank[scored], _SCORES)[0]
            if "heaviest" in shard:
                clumpy = shard["heaviest"] > 0
                self._scores[1:] += [np.histogram(rank[kind], _SCORES)[0] for kind in (~clumpy, clumpy)]
                log_mass = np.log10(shard["heaviest"][clumpy])
                self._masses += [np.histogram(some, _LOG_MASSES)[0] for some in (log_mass, log_mass[found[clumpy]])]
            yield shard

    def message(self) -> str:
        """One line for the terminal, so that images without a score do not go unnoticed."""
        others = ", ".join(f"{count:,} {status}" for status, count in self.status.items() if status != OK)
        return f"{self.detected:,} detections in {self.status[OK]:,} scored images." + (
            others and f" No score: {others}."
        )

    def summary(self) -> dict[str, Any]:
        summary = {"images": self.status.total(), "detected": self.detected, "status": dict(self.status)}
        if (roc := self._roc()) is not None:
            summary["auc"] = float(np.trapezoid(roc[1], roc[0]))
        if self._masses.any():
            summary["completeness"] = [
                {"log_mass": [low, low + 0.5], "images": images, "detected": found}
                for low, (images, found) in zip(_LOG_MASSES.tolist(), self._masses.T.tolist(), strict=False)
                if images
            ]
        return summary

    def plot(self, threshold: float) -> Figure:
        """The scores, and whichever of ROC curve and completeness the truth allows."""
        roc = self._roc()
        count = 1 + (roc is not None) + bool(self._masses.any())
        figure = Figure(figsize=(4.5 * count, 3.8), layout="constrained")
        panels = iter(figure.subplots(1, count, squeeze=False)[0])
        axes = next(panels)
        counts, edges = self._scores[0].reshape(-1, 25).sum(1), _SCORES[::25]
        shown = np.append(edges[:-1][counts > 0], threshold)
        axes.stairs(counts, edges, fill=True)
        axes.set_xlim(shown.min() - 1, shown.max() + 1)
        axes.axvline(threshold, color="k", ls="--", label=f"Threshold: {self.detected:,} detected")
        axes.set_yscale("symlog", linthresh=1)
        axes.set(xlabel="Score", ylabel=f"Images ({self.status[OK]:,} of {self.status.total():,} scored)")
        axes.legend()
        if roc is not None:
            axes = next(panels)
            axes.plot(*roc)
            axes.set(xlabel="False-positive rate", ylabel="True-positive rate", xlim=(0, 1), ylim=(0, 1))
        if self._masses.any():
            filled = self._masses[0] > 0
            (images, found), axes = self._masses[:, filled], next(panels)
            softened = (found + 0.5) / (images + 1)
            axes.errorbar(
                _LOG_MASSES[:-1][filled] + 0.25, found / images, (softened * (1 - softened) / images) ** 0.5, fmt="o"
            )
            axes.set(
                xlabel="log$_{10}$ of the heaviest subhalo (M$_\\odot$)", ylabel="Share detected", ylim=(-0.03, 1.03)
            )
        return figure

    def _roc(self) -> np.ndarray | None:
        above = np.pad(self._scores[1:, ::-1].cumsum(1), [(0, 0), (1, 0)])
        return above / above[:, -1:] if above[:, -1].all() else None

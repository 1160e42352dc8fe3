"""The `detect` command: score a catalogue or a lens table of any length, in constant memory."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict
from itertools import groupby, islice
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from detector.detection_table import write_detections
from detector.detections import OK, Detections, Detector
from detector.neural.detector import NeuralDetector, ThresholdSettings
from simlens.catalogue import Catalogue, is_catalogue
from simlens.errors import InputError
from simlens.generator import Seed
from simlens.grid import PIXELS_PER_SHARD
from simlens.lens_table import LensRow, read_lens_table
from simlens.observation import Observation
from simlens.render import Systematics
from simlens.runs import Arrays, RunSettings, open_run
from simlens.settings import PathText, parse, settings

_ROWS_PER_SHARD = 128
_SCORE_BINS = np.linspace(-10, 30, 81)


@settings
class DetectSettings(ThresholdSettings, RunSettings):
    """Keys of `simlens detect`."""

    input: PathText
    seed: Seed = 0
    """Accepted like everywhere else. Detection draws nothing at random."""


def detect(**keys: Any) -> Path:
    """Score every image of `input` and give the path of `detections.csv`. Keywords: `DetectSettings`."""
    config = parse(DetectSettings, keys)
    source: Catalogue | list[LensRow]
    if is_catalogue(config.input):
        source = catalogue = Catalogue(config.input)
        files, size = [], catalogue.instrument.grid.images_per_shard
    else:
        source = read_lens_table(config.input)
        files, size = sorted({file for row in source for file in row.files}), _ROWS_PER_SHARD
    ideal = isinstance(source, Catalogue) and source.config.systematics == Systematics()
    detector = NeuralDetector.of(config, config.device, ideal)

    def compute(rows: range) -> Arrays:
        if isinstance(source, Catalogue):
            return asdict(detector(source.observation(rows))) | {"name": np.array(source.names(rows))}
        return _score_rows(source[rows.start : rows.stop], detector)

    with open_run("detect", config, [Path(config.input), *files, config.model_file()]) as run:
        path = run.path / "detections.csv"
        if not run.finished:
            tally = _Tally()
            write_detections(path, tally.passing(run.shards("images", len(source), size, compute)), detector)
            run.save_figure("scores", tally.plot(detector.threshold))
            about = {
                "fingerprint": detector.fingerprint,
                "conditions": detector.conditions,
                "threshold": detector.threshold,
            }
            counts = {"images": len(source), "detected": tally.detected, "status": dict(tally.status)}
            run.save_summary(counts | about | {"false_positive_rate": detector.false_positive_rate})
            run.discard_shards()
        return path


def _score_rows(rows: Sequence[LensRow], detector: Detector) -> Arrays:
    """A row that cannot be read gets the reason as its status. Neighbours of one shape are scored together."""
    score, x, y = np.full((3, len(rows)), np.nan)
    result = asdict(Detections(score, np.zeros(len(rows), bool), np.empty(len(rows), object), x, y))

    def loaded() -> Iterator[tuple[int, Observation]]:
        for i, row in enumerate(rows):
            try:
                yield i, row.load()
            except InputError as error:
                result["status"][i] = f"bad_input: {error}"

    for (_, height, width, *_), alike in groupby(loaded(), lambda pair: (*pair[1].image.shape, *pair[1].psf.shape)):
        while batch := dict(islice(alike, max(1, PIXELS_PER_SHARD // (height * width)))):
            for key, values in asdict(detector(Observation.join(list(batch.values())))).items():
                result[key][list(batch)] = values
    labels = {
        "name": [row.name for row in rows],
        "band": [row.band for row in rows],
        "status": result["status"].tolist(),
    }
    return result | {key: np.array(values) for key, values in labels.items()}


class _Tally:
    """Counts that accumulate while shards stream past."""

    def __init__(self) -> None:
        self.status: Counter[str] = Counter()
        self.detected = 0
        self.histogram = np.zeros(len(_SCORE_BINS) - 1, int)

    def passing(self, shards: Iterable[Arrays]) -> Iterator[Arrays]:
        for shard in shards:
            self.status.update(str(status).partition(":")[0] for status in shard["status"])
            self.detected += int(shard["detected"].sum())
            scores = shard["score"][shard["status"] == OK].clip(_SCORE_BINS[0], _SCORE_BINS[-1])
            self.histogram += np.histogram(scores, _SCORE_BINS)[0]
            yield shard

    def plot(self, threshold: float) -> Figure:
        figure = Figure(figsize=(6, 4), layout="constrained")
        axes = figure.subplots()
        axes.stairs(self.histogram, _SCORE_BINS, fill=True)
        axes.axvline(threshold, color="k", ls="--", label=f"Threshold: {self.detected:,} detected")
        axes.set_yscale("symlog", linthresh=1)
        axes.set(
            xlabel="Score (logit)",
            ylabel="Images",
            title=f"{self.status[OK]:,} of {self.status.total():,} images scored",
        )
        axes.legend()
        return figure

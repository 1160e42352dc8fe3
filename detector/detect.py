"""The `detect` command: score a catalogue or a lens table of any length, in constant memory."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from itertools import groupby, islice
from pathlib import Path
from typing import Any

import numpy as np

from detector.detection_table import write_detections
from detector.detections import OK, Detections, Detector
from detector.neural.candidates import plot_candidates
from detector.neural.detector import REAL_MULTIPOLES, NeuralDetector, ThresholdSettings, suited_model
from detector.prepare.neighbours import without_neighbours
from detector.statistics import DetectionStatistics
from simlens.lens_table.rows import LensRow, files_of, read_lens_table
from simlens.lensing.grid import PIXELS_PER_SHARD
from simlens.mocks.catalogue import Catalogue, is_catalogue
from simlens.observing.observation import Observation
from simlens.runtime.errors import InputError
from simlens.runtime.runs import SharedRunSettings, open_run
from simlens.runtime.seeds import Seed
from simlens.runtime.settings import PathText, parse, settings
from simlens.runtime.shards import Arrays


@settings
class DetectSettings(ThresholdSettings, SharedRunSettings):
    """Keys of `simlens detect`."""

    input: PathText
    seed: Seed = 0
    """Accepted like everywhere else. Detection draws nothing at random."""


def detect(**keys: Any) -> Path:
    """Score every image of `input` and give the path of `detections.csv`. Keywords: `DetectSettings`."""
    config = parse(DetectSettings, keys)
    images = _Mocks(config.input) if is_catalogue(config.input) else _Cutouts(config.input)
    detector = NeuralDetector.of(config, config.device, images.ideal, images.suited)
    with open_run("detect", config, [Path(config.input), *images.files, detector.path]) as run:
        path = run.path / "detections.csv"
        if not run.finished(path.name):
            statistics, shards = (
                DetectionStatistics(),
                run.shards.stream("images", images.count, images.shard, partial(images.score, detector)),
            )
            write_detections(path, statistics.passing(shards), detector)
            run.save_figure("scores", statistics.plot(detector.threshold))
            if statistics.candidates:
                run.save_figure(
                    "candidates", plot_candidates(detector, [images.one(row) for _, row in statistics.candidates])
                )
            run.save_summary(statistics.summary() | detector.summary() | {"message": statistics.message()})
            run.shards.discard()
    return path


class _Mocks:
    """A catalogue, whose truth is passed on for the statistics but never shown to the detector."""

    def __init__(self, path: str) -> None:
        self.catalogue = Catalogue(path)
        self.count, self.shard = len(self.catalogue), self.catalogue.instrument.grid.images_per_shard
        self.ideal = self.catalogue.renderer("cpu").ideal
        self.suited = suited_model(self.catalogue.instrument.pixel_scale, self.catalogue.config.multipoles)
        self.files: list[Path] = []

    def one(self, row: int) -> tuple[str, Observation]:
        return self.catalogue.names(range(row, row + 1))[0], self.catalogue.observation(range(row, row + 1))

    def score(self, detector: Detector, rows: range) -> Arrays:
        heaviest = self.catalogue.subhaloes(rows).mass.numpy().max(1, initial=0)
        found = asdict(detector(self.catalogue.observation(rows)))
        return found | {"name": np.array(self.catalogue.names(rows)), "heaviest": heaviest}


class _Cutouts:
    """A lens table. A row that cannot be read gets the reason as its status."""

    ideal, shard = False, 128

    def __init__(self, path: str) -> None:
        self.rows = read_lens_table(path)
        self.count, self.files = len(self.rows), files_of(self.rows)
        self.suited = suited_to_table(self.rows)

    def one(self, row: int) -> tuple[str, Observation]:
        return self.rows[row].title, without_neighbours(self.rows[row].load())

    def score(self, detector: Detector, rows: range) -> Arrays:
        return _score_rows(self.rows[rows.start : rows.stop], detector)


def suited_to_table(rows: Sequence[LensRow]) -> str:
    """The shipped model that suits the first row that can be read."""
    for row in rows:
        with suppress(InputError):
            return suited_model(float(row.load().pixel_scale), REAL_MULTIPOLES)
    return "m2"


def score_cutouts(detector: Detector, observation: Observation) -> Detections:
    """With foreign light masked. The mask now and then takes a true image, so one that gets no score loses it again."""
    masked = Observation.join([without_neighbours(one) for one in observation.split(1)])
    found, changed = asdict(detector(masked)), (masked.mask != observation.mask).flatten(1).any(1).cpu().numpy()
    if again := np.flatnonzero(changed & (found["status"] != OK)).tolist():
        found["status"] = found["status"].astype(object)
        for key, values in asdict(detector(observation[again])).items():
            found[key][again] = values
    return Detections(**found)


def _score_rows(rows: Sequence[LensRow], detector: Detector) -> Arrays:
    """Adjacent rows of one shape are scored together."""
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
            for key, values in asdict(score_cutouts(detector, Observation.join(list(batch.values())))).items():
                result[key][list(batch)] = values
    labels = {
        "name": [row.name for row in rows],
        "band": [row.band for row in rows],
        "status": result["status"].tolist(),
    }
    return result | {key: np.array(values) for key, values in labels.items()}

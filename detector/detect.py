"""Looking for a subhalo in each of a set of images: in memory, and as the `detect` command."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch

from detector.choice import DetectorSettings, chosen
from detector.detection_table import Verdicts, verdicts_in, write_verdicts
from detector.detections import Detector
from detector.image_sets import Lenses, MockImages, TableImages, image_set
from detector.statistics import DetectionStatistics
from simlens.runtime.devices import choose_device
from simlens.runtime.runs import SharedRunSettings, open_run
from simlens.runtime.settings import PathText, parse, settings
from simlens.runtime.shards import IN_MEMORY, Arrays, Shards


@settings
class DetectSettings(DetectorSettings, SharedRunSettings):
    """Keys of `simlens detect`."""

    input: PathText


def find_subhaloes(lenses: Lenses, detector: Any = None, *, shards: Shards = IN_MEMORY) -> Verdicts:
    """Judge whether each image holds a subhalo.

    `lenses` are mocks, a catalogue or a lens table. `detector` is a `Detector`, or the name or file of a model. By
    default it is the shipped model that suits the images.
    """
    images = image_set(lenses)
    judge = chosen(detector, images.kind)
    return Verdicts(list(verdicts_in(_judged(images, judge, choose_device(), shards), judge.fingerprint)))


def detect(**keys: Any) -> Path:
    """Score every image of `input`, in constant memory, and give the path of `detections.csv`."""
    config = parse(DetectSettings, keys)
    images = image_set(config.input)
    detector, device = config.detector(images.kind, config.device), choose_device(config.device)
    with open_run("detect", config, [Path(config.input), *images.files, *config.model_files(images.kind)]) as run:
        path = run.path / "detections.csv"
        if not run.finished(path.name):
            statistics = DetectionStatistics()
            shards = statistics.passing(_judged(images, detector, device, run.shards))
            write_verdicts(path, verdicts_in(shards, detector.fingerprint))
            run.save_figure("scores", statistics.plot(detector.threshold))
            candidates = [images.one(row) for _, row in statistics.candidates]
            if candidates and (figure := detector.plot_candidates(candidates)):
                run.save_figure("candidates", figure)
            run.save_summary(statistics.summary() | detector.summary() | {"message": statistics.message()})
            run.shards.discard()
    return path


def _judged(
    images: MockImages | TableImages, detector: Detector, device: torch.device, shards: Shards
) -> Iterator[Arrays]:
    size = images.shard_size(device) if detector.takes_injections else 1
    return shards.stream("images", len(images), size, partial(images.judge, detector))

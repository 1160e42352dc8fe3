"""The `imaging` command."""

from pathlib import Path
from typing import Any

from detector.detections import OK
from detector.imaging.analysis import AnalysisSettings
from detector.imaging.detector import ImagingDetector
from detector.imaging.scan import MARGIN
from detector.imaging.survey import ImagingResult, gravitational_imaging
from sensitivity.maps.survey import map_sensitivity
from simlens.lens_table.rows import files_of, read_lens_table
from simlens.runtime.runs import Run, SharedRunSettings, open_run
from simlens.runtime.seeds import Seed
from simlens.runtime.settings import PathText, fields_of, parse, settings
from simlens.runtime.storage import file_stem


@settings
class ImagingSettings(AnalysisSettings, SharedRunSettings):
    """Keys of `simlens imaging`."""

    input: PathText
    seed: Seed = 0
    """Only nested sampling draws anything at random."""


def imaging(**keys: Any) -> Path:
    """Model, search and map every image of `input`, and give the path of `imaging.csv`. Keywords: `ImagingSettings`."""
    config = parse(ImagingSettings, keys)
    rows = read_lens_table(config.input)
    detector = ImagingDetector(device=config.device, seed=config.seed, **fields_of(config, AnalysisSettings))
    with open_run("imaging", config, [Path(config.input), *files_of(rows)]) as run:
        if not run.finished("imaging.csv"):
            result = gravitational_imaging(rows, detector, shards=run.shards)
            store_imaging(run, result)
            failed = {one.title: one.status for one in result if one.status != OK}
            if any(one.status == OK for one in result):
                map_sensitivity(result, detector, haloes={"profile": "pseudo_jaffe"}).save(
                    run.path / "sensitivity.fits"
                )
            numbers = {"images": len(rows), "threshold": detector.threshold, "region_margin": MARGIN}
            detections = [one.title for one in result if one.detected]
            run.save_summary(numbers | {"detections": detections, "without_result": failed, "message": str(result)})
    return run.path / "imaging.csv"


def figure_name(index: int, title: str) -> str:
    return "lenses/" + file_stem(index, title)


def store_imaging(run: Run, result: ImagingResult) -> None:
    """Write `imaging.csv`, `imaging.npz` and the figure of each image that has a model."""
    for index, one in enumerate(result):
        if one.smooth is not None:
            run.save_figure(figure_name(index, one.title), result.plot(index))
    result.save(run.path / "imaging.npz")
    result.write_table(run.path / "imaging.csv")

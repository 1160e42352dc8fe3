"""The `imaging` command."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from detector.detection_table import FORMAT_VERSION
from detector.detections import OK
from detector.imaging.analysis import AnalysisSettings
from detector.imaging.detector import ImagingDetector, is_detection
from detector.imaging.scan import MARGIN
from sensitivity.imaging_figure import plot_analysis
from sensitivity.maps.from_evidence import imaging_map
from sensitivity.maps.map import SensitivityMap, save_maps
from simlens.lens_table.rows import LensRow, files_of, read_lens_table
from simlens.runtime.runs import Run, SharedRunSettings, open_run
from simlens.runtime.seeds import Seed
from simlens.runtime.settings import PathText, fields_of, parse, settings
from simlens.runtime.shards import Arrays
from simlens.runtime.storage import file_stem
from simlens.runtime.tables import write_table

_MODEL = (
    *("einstein_radius", "axis_ratio", "slope", "position_angle", "shear_1", "shear_2", "lens_x_pixel", "lens_y_pixel"),
    *("log_satellite_mass", "source_pixels", "regularisation", "chi_squared_per_cell"),
)
_CANDIDATE = (
    *("delta_log_evidence", "log_subhalo_mass", "x_pixel", "y_pixel", "distance", "east", "north", "near_neighbour"),
    *("failed_criteria", "log_subhalo_mass_error", "log_deprojected_mass_16", "log_deprojected_mass_84"),
    *("delta_log_evidence_pseudo_jaffe", "delta_log_evidence_nfw", "log_subhalo_mass_nfw"),
    *("delta_log_evidence_multipoles", "correction_sigma"),
    *("nested_delta_log_evidence", "nested_error", "nested_mesh_laplace", "nested_log_mass"),
)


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
            fits = detector.analyse_table(run, rows)
            if maps := store_imaging(run, rows, fits, detector, "pseudo_jaffe"):
                save_maps(run.path / "sensitivity.fits", maps)
            detections = [row.title for row, fit in zip(rows, fits, strict=True) if is_detection(fit)]
            failed = {row.title: str(fit["status"]) for row, fit in zip(rows, fits, strict=True) if fit["status"] != OK}
            numbers = {"images": len(rows), "threshold": detector.threshold, "region_margin": MARGIN}
            message = f"Images: {len(rows):,}. Detections: {len(detections):,}. Without a result: {len(failed):,}."
            run.save_summary(numbers | {"detections": detections, "without_result": failed, "message": message})
    return run.path / "imaging.csv"


def figure_name(index: int, row: LensRow) -> str:
    return "lenses/" + file_stem(index, row.title)


def store_imaging(
    run: Run, rows: Sequence[LensRow], fits: Sequence[Arrays], detector: ImagingDetector, profile: str
) -> list[SensitivityMap]:
    """Write `imaging.csv` and each image's figure, and give the maps of the lenses' first rows."""
    table, maps = [], dict[str, SensitivityMap | None]()
    for index, (row, fit) in enumerate(zip(rows, fits, strict=True)):
        one = imaging_map(row.name, fit, profile, detector, row) if fit["status"] == OK else None
        maps.setdefault(row.name, one)
        if "image" in fit:
            run.save_figure(figure_name(index, row), plot_analysis(row.title, fit, one))
        values = {key: fit[key].item() for key in _MODEL + _CANDIDATE if key in fit and one is not None}
        table.append(
            {key: round(value, 4) if isinstance(value, float) else value for key, value in values.items()}
            | {"name": row.name, "band": row.band, "status": str(fit["status"]), "detected": is_detection(fit)}
            | {"fingerprint": detector.fingerprint, "format_version": FORMAT_VERSION}
        )
    first = ["name", "band", "status", *_MODEL[:3], _CANDIDATE[0], "detected"]
    write_table(
        run.path / "imaging.csv", [*first, *_CANDIDATE[1:], *_MODEL[3:], "fingerprint", "format_version"], table
    )
    return [one for one in maps.values() if one is not None]

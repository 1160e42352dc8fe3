"""Gravitational imaging as a detector, of single observations and of whole lens tables."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from typing import Any

import numpy as np
import torch

from detector.detections import OK, Detections
from detector.imaging.analysis import AnalysisSettings, Depth, analyse
from detector.imaging.scan import THRESHOLD, Scan
from detector.imaging.smooth import Hints
from simlens import __version__
from simlens.lens_table.rows import LensRow
from simlens.observing.observation import Observation
from simlens.profiles.haloes import PseudoJaffe
from simlens.runtime.devices import choose_device
from simlens.runtime.errors import InputError
from simlens.runtime.runs import Run
from simlens.runtime.settings import parse
from simlens.runtime.shards import Arrays

_LEAST_SHARE = 0.25
"""Of a halo's linear signal that another band must show, within 2σ. A refitted smooth model hides some."""


class ImagingDetector:
    """Scores are Δln E. Keywords are the fields of `AnalysisSettings`."""

    threshold, false_positive_rate, mass_definition = THRESHOLD, 0.0, PseudoJaffe.mass_definition

    def __init__(self, *, device: str | torch.device | None = None, seed: int = 0, **keys: Any) -> None:
        self.config, self.device, self.seed = parse(AnalysisSettings, keys), choose_device(device), seed

    @property
    def fingerprint(self) -> str:
        """Sampling only confirms what the maps assume, so it does not count."""
        keys = asdict(self.config) | {"evidence": None, "live_points": None, "version": __version__}
        return "gi-" + hashlib.sha256(json.dumps(keys).encode()).hexdigest()[:12]

    def summary(self) -> dict[str, Any]:
        """What a result needs to say about this detector."""
        names = "fingerprint", "threshold", "false_positive_rate"
        return {"model": "imaging"} | {name: getattr(self, name) for name in names}

    def __call__(self, observation: Observation) -> Detections:
        results = [self.analyse(one) for one in observation.split(1)]
        score, x, y = (
            np.array([result[key] if result["status"] == OK else np.nan for result in results])
            for key in ("delta_log_evidence", "x_pixel", "y_pixel")
        )
        detected = np.array([is_detection(result) for result in results])
        return Detections(score, detected, np.array([result["status"] for result in results]), x, y)

    def analyse(self, observation: Observation, until: Depth = "search", **keys: Any) -> Arrays:
        """All that is found in a batch of one: see `detector.imaging.analysis.analyse`."""
        return analyse(observation.to(self.device), self.config, until=until, seed=self.seed, **keys)

    def analyse_table(self, run: Run, rows: Sequence[LensRow], until: Depth = "search") -> list[Arrays]:
        """Each row's analysis, resumably. A detection must also agree with the lens's other bands."""
        results = list(run.shards.stream("imaging", len(rows), 1, partial(self._analyse_row, run, rows, until)))
        bands: dict[str, list[Arrays]] = {}
        for row, result in zip(rows, results, strict=True):
            bands.setdefault(row.name, []).append(result)
        for row, result in zip(rows, results, strict=True):
            if is_detection(result) and any(
                _contradicts(other, result) for other in bands[row.name] if other is not result
            ):
                result["failed_criteria"] = np.array("bands")
        return results

    def _analyse_row(self, run: Run, rows: Sequence[LensRow], until: Depth, index: range) -> Arrays:
        row = rows[index.start]
        try:
            observation = row.load()
            hints = Hints(
                row.einstein_radius, *(_offset(row, observation, p) for p in (row.lens_pixel, row.satellite_pixel))
            )
        except InputError as error:
            return {"status": np.array(f"bad_input: {error}")}
        result, axes = self.analyse(observation, until, hints=hints, cache=run.shards.cached), row.sky_axes
        if axes is not None and "offset" in result:
            result |= dict(zip(("east", "north"), axes @ result["offset"], strict=True)) | {"sky_axes": axes}
        return result


def is_detection(result: Arrays) -> bool:
    return bool(result["status"] == OK and result.get("failed_criteria") == "")


def _offset(row: LensRow, observation: Observation, pixel: tuple[float, float] | None) -> tuple[float, float] | None:
    """From the middle of the image."""
    if pixel is None:
        return None
    height, width = observation.image.shape[1:]
    if not (0 <= pixel[0] < width and 0 <= pixel[1] < height):
        raise InputError(f"{row.where}: the pixel ({pixel[0]:g}, {pixel[1]:g}) is outside the image.")
    return pixel[0] - (width - 1) / 2, pixel[1] - (height - 1) / 2


def _contradicts(other: Arrays, candidate: Arrays) -> bool:
    """Whether the band `other` should show the candidate, and does not. Without WCSs, the bands share their axes."""
    if other["status"] != OK:
        return False
    offset = candidate["offset"]
    if "sky_axes" in other and "sky_axes" in candidate:
        offset = np.linalg.lstsq(other["sky_axes"], candidate["sky_axes"] @ offset)[0]
    size = np.array(other["region"].shape)
    row, column = ((other["centre"] + offset)[::-1] / other["pixel_scale"] + size / 2).astype(int).clip(0, size - 1)
    found, expected = Scan("pseudo_jaffe", *other["scan_pseudo_jaffe"]).at(
        float(candidate["log_subhalo_mass"]), row, column
    )
    return found < _LEAST_SHARE * expected - 2

"""Gravitational imaging as a detector, of single images and of the rows of lens tables."""

import hashlib
import json
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from detector.detections import OK, Detections, Detector
from detector.imaging.analysis import AnalysisSettings, analyse
from detector.imaging.mass import KINDS
from detector.imaging.result import ImageAnalysis
from detector.imaging.scan import THRESHOLD
from detector.prepare.cutouts import hints_of, identity_of
from simlens import __version__
from simlens.dark_matter.model import DarkMatter
from simlens.dark_matter.subhaloes import HaloSettings
from simlens.lens_table import LensRow
from simlens.observing.observation import Observation
from simlens.runtime.devices import choose_device
from simlens.runtime.errors import InputError
from simlens.runtime.settings import parse, plain

_LEAST_SHARE = 0.25
"""Of a halo's linear signal that another band must show, within 2σ. A refitted smooth model hides some."""


class ImagingDetector(Detector):
    """Detects subhaloes by Bayesian evidence: its score is Δln E. Keywords are the fields of `AnalysisSettings`."""

    threshold, false_positive_rate, takes_injections = THRESHOLD, 0.0, False

    def __init__(self, *, device: str | torch.device | None = None, seed: int = 0, **keys: Any) -> None:
        self.config, self.device, self.seed = parse(AnalysisSettings, keys), choose_device(device), seed
        # Sampling only confirms what the maps assume, so it does not count.
        deciding = plain(self.config) | {"evidence": None, "live_points": None, "version": __version__}
        self.fingerprint = "gi-" + hashlib.sha256(json.dumps(deciding).encode()).hexdigest()[:12]

    @property
    def name(self) -> str:
        return "imaging"

    def __call__(self, observation: Observation) -> Detections:
        return Detections.join([detections_of(self.analyse(one)) for one in observation.split(1)])

    def judge_rows(self, table: Sequence[LensRow], rows: range) -> tuple[Detections, list[str]]:
        results = [self.analyse_row(table[i]) for i in rows]
        names = {result.name for result in results if result.detected}
        others = [self.analyse_row(row) for i, row in enumerate(table) if row.name in names and i not in rows]
        results = across_bands(results + others)[: len(rows)]
        return Detections.join([detections_of(one) for one in results]), [one.identity for one in results]

    def limits(self, smooth: Observation, haloes: HaloSettings, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        return self.analyse(smooth, search_subhaloes=False).limits(scanned_profile(haloes), x, y)

    def analyse(self, observation: Observation, **keys: Any) -> ImageAnalysis:
        """All that is found in a batch of one. Keywords are those of `detector.imaging.analysis.analyse`."""
        result = analyse(observation.to(self.device), self.config, seed=self.seed, **keys)
        return replace(result, fingerprint=self.fingerprint)

    def analyse_row(self, row: LensRow, **keys: Any) -> ImageAnalysis:
        """`analyse`, with the row's hints and labels."""
        try:
            image = row.read()
        except InputError as error:
            return self.refused(row, str(error))
        return replace(
            self.analyse(image.observation, hints=hints_of(row, image), **keys),
            name=row.name,
            band=row.band,
            identity=identity_of(image.observation),
            corner=np.array(image.corner),
            wcs="" if image.wcs is None else image.wcs.to_header_string(),
            sky_axes=image.sky_axes,
            stellar_mass=10 ** (row.log_stellar_mass or math.nan),
            r_eff_kpc=row.r_eff_kpc or math.nan,
        )

    def refused(self, row: LensRow, cause: str) -> ImageAnalysis:
        """The result for a row that cannot be used."""
        status = f"bad_input: {cause}"
        return ImageAnalysis(status, np.zeros(2, int), name=row.name, band=row.band, fingerprint=self.fingerprint)


def scanned_profile(haloes: HaloSettings) -> str:
    """Which of imaging's own two kinds of halo `haloes` are."""
    given = DarkMatter(name="paper", haloes=haloes).haloes
    for profile, kind in KINDS.items():
        if DarkMatter(name="paper", haloes=kind).haloes == replace(given, mass_function=kind.mass_function):
            return profile
    raise InputError("Imaging has limits only for its own haloes: nfw or pseudo_jaffe, of the usual concentration.")


def detections_of(result: ImageAnalysis) -> Detections:
    if result.status != OK or result.candidate is None:
        return Detections.refused(result.status)
    best = result.candidate.best
    values = best.delta_log_evidence, result.detected, OK, *result.pixel(best.position)
    return Detections(*(np.array([value]) for value in values))


def across_bands(results: Sequence[ImageAnalysis]) -> list[ImageAnalysis]:
    """With the criterion that a detection must agree with the lens's other bands."""
    bands: dict[str, list[ImageAnalysis]] = {}
    for result in results:
        bands.setdefault(result.name, []).append(result)
    return [
        replace(result, candidate=replace(result.candidate, failed_criteria="bands"))
        if result.detected and result.candidate and any(_contradicts(other, result) for other in bands[result.name])
        else result
        for result in results
    ]


def _contradicts(other: ImageAnalysis, result: ImageAnalysis) -> bool:
    """Whether the band `other` should show the detection, and does not. Only WCSs can say where it should."""
    if other is result or other.status != OK or other.smooth is None or result.candidate is None:
        return False
    if other.sky_axes is None or result.sky_axes is None:
        return False
    halo = result.candidate.best
    offset = np.linalg.lstsq(other.sky_axes, result.sky_axes @ halo.offset)[0]
    row, column = other.smooth.nearest_pixels(*(other.lens.centre + offset))
    found, expected = other.scan(halo.profile).at(halo.log_mass, int(row), int(column))
    return found < _LEAST_SHARE * expected - 2

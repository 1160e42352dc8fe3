"""Joining stored maps, detections and excess, and refusing those that do not belong together."""

import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from detector.detection_table import Verdict
from detector.detections import OK
from inference.likelihoods.models import MODELS
from inference.likelihoods.rate_factor import Measured, RateFactor
from inference.likelihoods.survey import Survey
from sensitivity.excess import measurement as excess
from sensitivity.maps.map import Exposure
from simlens.profiles.haloes import PseudoJaffe
from simlens.runtime.errors import InputError
from simlens.runtime.tables import read_table


def match(names: Sequence[str], verdicts: Sequence[Verdict]) -> tuple[dict[int, Verdict], dict[str, str]]:
    """The verdict of each of the maps `names` that has one, and the reason why each other lens is left out.

    Names match whatever their case, because FITS software capitalises extension names.
    """
    mapped, judged = _index(names, "maps"), _index([verdict.name for verdict in verdicts], "detections")
    unmapped = (verdicts[i] for key, i in judged.items() if key not in mapped)
    left_out, used = {one.name: "no map" if one.status == OK else one.status for one in unmapped}, {}
    for key, lens in mapped.items():
        verdict = verdicts[judged[key]] if key in judged else Verdict(key, "no row in the detections", False)
        if verdict.status == OK:
            used[lens] = verdict
        else:
            left_out[names[lens]] = verdict.status
    if not used:
        name, reason = list(left_out.items())[-1]
        raise InputError(f"No lens has both a map and a verdict ({name}: {reason}).")
    return used, left_out


def join(exposure: Exposure, verdicts: Sequence[Verdict]) -> tuple[Survey, dict[str, str]]:
    """The lenses that `match`, for a posterior on the half-mode mass."""
    used, left_out = match(exposure.names, verdicts)
    detected, score = np.array([(verdict.detected, verdict.score) for verdict in used.values()]).T
    survey = Survey(exposure.select(list(used)) if left_out else exposure, detected > 0, score)
    check_detector(survey.exposure.headers, (verdict.fingerprint for verdict in verdicts), "detections")

    definitions = {header["MASSDEF"] for header in survey.exposure.headers if "MASSDEF" in header}
    if len(definitions) > 1 or PseudoJaffe.mass_definition in definitions:
        raise InputError(
            f"The mass function counts NFW haloes by M_max, but the maps give: {'; '.join(sorted(definitions))}. "
            "Pseudo-Jaffe maps are for mass_function=power_law."
        )
    blind = survey.exposure.expected(MODELS[:1])[0] + survey.exposure.column("FPRATE") == 0
    if (impossible := np.flatnonzero(blind & survey.detected)).size:
        raise InputError(
            f"{survey.exposure.names[impossible[0]]} has a detection, but its map says that nothing is detectable "
            "and gives no FPRATE, so no model can explain it."
        )
    return survey, left_out


def check_detector(headers: Iterable[Mapping[str, Any]], fingerprints: Iterable[str | None], what: str) -> None:
    """Refuse `what` unless it has the maps' detector and threshold. Other codes' results need state none."""
    found = {*fingerprints, *(header.get("DETECTOR") for header in headers)} - {None}
    if len(found) > 1:
        raise InputError(
            f"The maps and the {what} come from different detectors or thresholds: {sorted(map(str, found))}. "
            "Make them with the same model, false_positive_rate and conditions."
        )


def read_rate_factor(path: str | Path, exposure: Exposure) -> RateFactor:
    """E from an `excess.csv`. Where it has no `rate_factor` column, its `excess` stands in."""
    rows = read_table(path, ["experiment", "log_m_hm", "excess", "excess_error"])
    check_detector(exposure.headers, (row.text("fingerprint", None) for row in rows), "excess")
    points = []
    for row in rows:
        row.check_format(excess.KIND, excess.FORMAT_VERSION)
        raw = row.number("excess", math.nan)
        if row.text("experiment") == "mass_function" and math.isfinite(raw):
            point = Measured(
                row.number("log_m_hm", None),
                row.number("f_sub", 0.01),
                row.number("rate_factor", raw),
                row.number("excess_error"),
            )
            if not (0 <= point.value < math.inf and 0 <= point.error < math.inf and 0 < point.f_sub <= 1):
                raise InputError(
                    f"{row.where}: an excess and its error must be finite and not negative, and f_sub above 0."
                )
            points.append(point)
    if not points:
        raise InputError(f"{path} has no mass_function row with an excess.")
    return RateFactor.through(points)


def _index(names: Sequence[str], what: str) -> dict[str, int]:
    index: dict[str, int] = {}
    for i, name in enumerate(names):
        if index.setdefault(name.casefold(), i) != i:
            raise InputError(f"The {what} hold two lenses named {name}.")
    return index

"""Joining stored maps, detections and excess, and refusing those that do not belong together."""

import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from detector.detection_table import Verdict
from detector.detections import OK
from inference.likelihoods.rate_factor import Measured, RateFactor
from inference.likelihoods.survey import Survey
from sensitivity.excess import measurement
from sensitivity.maps.map import Exposure
from simlens.dark_matter.mass_function import Shape, describe_shape
from simlens.dark_matter.model import check_same_model
from simlens.observing.identity import content_of, same_lens
from simlens.profiles.haloes import PseudoJaffe
from simlens.runtime.errors import InputError
from simlens.runtime.tables import read_table


def match(
    names: Sequence[str], headers: Sequence[Mapping[str, Any]], verdicts: Sequence[Verdict]
) -> tuple[dict[int, Verdict], dict[str, str]]:
    """The verdict for each map that has one, and the reason why each other lens is left out.

    Names match whatever their case, because FITS software capitalises extension names. A lens speaks through the
    band of its map or, if that names none, through its first usable one.
    """
    mapped, judged = _index(names, "maps"), dict[str, list[Verdict]]()
    _index(list(dict.fromkeys(verdict.name for verdict in verdicts)), "detections")
    for verdict in verdicts:
        judged.setdefault(verdict.name.casefold(), []).append(verdict)
    unmapped = (_first_usable(rows) for key, rows in judged.items() if key not in mapped)
    left_out = {one.name: "no map" if one.status == OK else one.status for one in unmapped}
    used, counted = {}, dict[str, str]()
    for key, lens in mapped.items():
        name, band, rows = names[lens], headers[lens].get("BAND"), judged.get(key, [])
        rows = [row for row in rows if not band or row.band in (band, "")]
        verdict = (
            _first_usable(rows)
            if rows
            else Verdict(name, f"no row in the detections{(band and f' for {band}') or ''}", False)
        )
        identities = [one for one in (headers[lens].get("IDENTITY"), verdict.identity) if one]
        if verdict.status != OK:
            left_out[name] = verdict.status
        elif len(identities) == 2 and not same_lens(*identities):
            raise InputError(
                f"The map and the verdict named {name} are of different lenses or images. "
                "Make both from the same catalogue or lens table, with input=."
            )
        elif identities and (first := counted.setdefault(content_of(identities[-1]), name)) != name:
            left_out[name] = f"it repeats the image of {first}"
        else:
            used[lens] = verdict
    if not used:
        name, reason = list(left_out.items())[-1]
        raise InputError(f"No lens has both a map and a verdict ({name}: {reason}).")
    return used, left_out


def _first_usable(rows: Sequence[Verdict]) -> Verdict:
    return next((row for row in rows if row.status == OK), rows[0])


def join(exposure: Exposure, verdicts: Sequence[Verdict], shape: Shape = "lovell2020") -> tuple[Survey, dict[str, str]]:
    """The lenses that `match`, for a posterior on the half-mode mass."""
    used, left_out = match(exposure.names, exposure.headers, verdicts)
    detected, score = np.array([(verdict.detected, verdict.score) for verdict in used.values()]).T
    survey = Survey(exposure.select(list(used)) if left_out else exposure, detected > 0, score, shape=shape)
    check_detector(survey.exposure.headers, (verdict.fingerprint for verdict in verdicts), "detections")
    check_dark_matter(survey.exposure, {verdict.dark_matter for verdict in used.values()}, "detections")

    definitions = {header["MASSDEF"] for header in survey.exposure.headers if "MASSDEF" in header}
    if len(definitions) > 1 or PseudoJaffe.mass_definition in definitions:
        raise InputError(
            f"The mass function counts NFW haloes by M_max, but the maps give: {'; '.join(sorted(definitions))}. "
            "Pseudo-Jaffe maps are for mass_function=power_law."
        )
    blind = survey.exposure.expected(survey.models[:1])[0] + survey.exposure.column("FPRATE") == 0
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


def check_dark_matter(exposure: Exposure, labels: Iterable[str | None], what: str) -> None:
    """Refuse `what` unless it is of the maps' model. Maps that state none suit any settings of `paper`."""
    stated = any("DARKMAT" in header for header in exposure.headers)
    theirs = (label if stated else label and label.split()[0] for label in labels)
    check_same_model([exposure.dark_matter, *theirs], f"The maps and the {what}")


def check_shape(described: str, shape: Shape) -> None:
    """Refuse an excess that was measured with another mass function than `shape`."""
    if described != describe_shape(shape):
        raise InputError(
            f"The excess was measured with another mass function ({described}): give that as mass_function."
        )


def read_rate_factor(path: str | Path, exposure: Exposure, shape: Shape = "lovell2020") -> RateFactor:
    """E from an `excess.csv`. Where it has no `rate_factor` column, its `excess` stands in."""
    rows = read_table(path, ["experiment", "log_m_hm", "excess", "excess_error"])
    check_detector(exposure.headers, (row.text("fingerprint", None) for row in rows), "excess")
    # Our own files from before the models had names are of `paper`. Other codes' are taken on trust.
    labels = (row.text("dark_matter", "paper" if row.label("fingerprint") else None) for row in rows)
    check_dark_matter(exposure, labels, "excess")
    points = []
    for row in rows:
        row.check_format(measurement.KIND, measurement.FORMAT_VERSION)
        check_shape(
            row.text("mass_function", describe_shape("lovell2020" if row.label("fingerprint") else shape)), shape
        )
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
    if not points and not any(row.number("trials", None) == 0 for row in rows):  # Skipped trials are no fault.
        raise InputError(f"{path} has no mass_function row with an excess.")
    return RateFactor.through(points, shape)


def _index(names: Sequence[str], what: str) -> dict[str, int]:
    index: dict[str, int] = {}
    for i, name in enumerate(names):
        if index.setdefault(name.casefold(), i) != i:
            raise InputError(f"The {what} hold two lenses named {name}.")
    return index

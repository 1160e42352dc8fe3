"""The whole chain on a table of cutouts.

The posterior takes one detector's verdicts with that same detector's maps. Where that is the network, gravitational
imaging supplies the lens models and a second opinion, which only the report shows.
"""

import logging
from dataclasses import asdict
from functools import partial
from typing import Any

import numpy as np

from detector.detection_table import read_verdicts, write_detections
from detector.detections import OK, Detections, Detector
from detector.imaging.detector import is_detection
from inference.chain.report import write_report
from inference.commands import infer
from inference.inputs import join
from inference.likelihoods.rate_factor import RateFactor
from sensitivity.commands import ExcessSettings, describe_maps, make_maps, run_trials, store_maps
from sensitivity.imaging import figure_name, store_imaging
from sensitivity.maps.map import Exposure, SensitivityMap, plot_maps
from sensitivity.samples.fitted import fitted_observation
from sensitivity.samples.selection import IMAGING, Table, usable_fits
from simlens.runtime.runs import Run
from simlens.runtime.shards import Arrays
from simlens.runtime.storage import file_stem


def run_table(run: Run, lenses: Table, config: ExcessSettings) -> dict[str, Any]:
    """Store every result and the report, and give the summary."""
    imaging, rows = config.imaging(), lenses.rows
    fits = imaging.analyse_table(run, rows)
    first = {rows[i].name: fits[i] for i in lenses.first_rows}
    factor, excess = None, None
    if config.model == IMAGING:
        maps = store_imaging(run, rows, fits, imaging, "nfw")
        verdicts, described = read_verdicts(run.path / "imaging.csv"), imaging.summary()
        usable_fits(first)
        store_maps(run, maps)
        summary = describe_maps(maps, config.f_sub)
    else:
        detector, described = lenses.detector, lenses.detector.summary()
        found = run.shards.gather("verdicts", len(first), 1, partial(_verdict, detector, list(first.values())))
        labels = {"name": np.array(list(first)), "band": np.array([rows[i].band for i in lenses.first_rows])}
        write_detections(run.path / "detections.csv", [found | labels], detector)
        verdicts = read_verdicts(run.path / "detections.csv")
        judged = zip(first.items(), found["status"], strict=True)
        sample = lenses.fitted({name: fit | {"status": status} for (name, fit), status in judged})
        findings = run_trials(run, sample, detector, make_maps(run, sample, detector, config), config)
        store_imaging(run, rows, fits, imaging, "pseudo_jaffe")
        maps, excess, summary = findings.maps, findings.excess, findings.summary()
        factor = RateFactor.of(excess)

    survey, left_out = join(Exposure.of(maps), verdicts)
    summary |= {"detector": described, "posterior": infer(run, survey, left_out, None, factor)[1]}
    sections = _sections(run, lenses, fits, [] if config.model == IMAGING else maps)
    for verdict, section in zip(verdicts, sections, strict=True):
        section["verdict"] = verdict
    write_report(run, "own_lenses.html", **summary, sections=sections, trials=excess)
    logging.getLogger("simlens").warning(
        f"Lenses with a verdict: {len(survey.detected):,} of {len(first):,}. Detections: {survey.detections:,}. "
        + summary["posterior"]["message"]
    )
    return summary


def _verdict(detector: Detector, fits: list[Arrays], index: range) -> Arrays:
    """On the image with the lens model's mask. The network would take a luminous satellite's mass for a subhalo."""
    fit = fits[index.start]
    if fit["status"] != OK:
        return asdict(Detections.refused(str(fit["status"])))
    if np.isfinite(fit["log_satellite_mass"]):
        return asdict(Detections.refused("luminous_satellite"))
    found = asdict(detector(fitted_observation(fit)))
    return found | {
        f"{axis}_pixel": found[f"{axis}_pixel"] + edge for axis, edge in zip("xy", fit["corner"], strict=True)
    }


def _sections(run: Run, lenses: Table, fits: list[Arrays], maps: list[SensitivityMap]) -> list[dict[str, Any]]:
    """For each lens, the figure of the network's map and what imaging found in each band."""
    sections: dict[str, dict[str, Any]] = {row.name: {"figure": None, "bands": []} for row in lenses.rows}
    for index, one in enumerate(maps):
        sections[one.name]["figure"] = figure = f"maps/{file_stem(index, one.name)}"
        run.save_figure(figure, plot_maps([one]))
    for index, (row, fit) in enumerate(zip(lenses.rows, fits, strict=True)):
        numbers = {key: value.item() for key, value in fit.items() if not value.shape}
        labels = {"band": row.band, "detected": is_detection(fit), "figure": "image" in fit and figure_name(index, row)}
        sections[row.name]["bands"].append(numbers | labels)
    return list(sections.values())

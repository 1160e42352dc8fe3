"""The whole chain on mock lenses, whose subhaloes are drawn from a known truth."""

import math
from dataclasses import asdict
from functools import partial
from typing import Any

import numpy as np

from detector.detection_table import Verdict, read_verdicts, write_detections
from inference.chain.report import write_report
from inference.commands import infer
from inference.inputs import join
from inference.likelihoods.rate_factor import RateFactor
from inference.posterior.half_mode import LEAST_INFORMATION, Posterior, draw_posteriors
from inference.simulated_surveys import SURVEYS, SimulatedSurveys
from sensitivity.commands import SHOWN, ExcessSettings, make_maps, run_trials
from sensitivity.maps.map import Exposure, SensitivityMap
from sensitivity.samples.sample import LensSample
from sensitivity.samples.selection import Mocks
from simlens.dark_matter.mass_function import MassFunction
from simlens.dark_matter.subhaloes import draw_population
from simlens.observing.figures import show_image
from simlens.observing.observation import Observation
from simlens.runtime.results import Figure
from simlens.runtime.runs import Run
from simlens.runtime.seeds import Stream

_LARGER_SURVEYS = (100, 1000)
_COLUMNS = 4


def run_mocks(run: Run, lenses: Mocks, config: ExcessSettings, truth: MassFunction) -> dict[str, Any]:
    """Store every result and the report, and give the summary."""
    sample, detector = lenses.sample(run), lenses.detector
    observe = partial(_observe, sample, truth)
    found = run.shards.gather("survey", len(sample), 100, lambda rows: asdict(detector(observe(rows))))
    findings = run_trials(run, sample, detector, make_maps(run, sample, detector, config), config)
    write_detections(run.path / "detections.csv", [found | {"name": np.array(sample.names)}], detector)

    exposure, verdicts = Exposure.of(findings.maps), read_verdicts(run.path / "detections.csv")
    (survey, left_out), factor = join(exposure, verdicts), RateFactor.of(findings.excess)
    posterior, inferred = infer(run, survey, left_out, None, factor, truth.log_m_hm)
    known = Posterior(survey.log_likelihood(truth.f_sub, factor))
    random = np.random.default_rng(sample.key(Stream.SURVEY))
    forecasts = [SimulatedSurveys.simulate(exposure, size, truth, factor, random) for size in _LARGER_SURVEYS]
    summary = findings.summary() | {
        "truth": {"log_m_hm": truth.log_m_hm, "f_sub": truth.f_sub},
        "detector": detector.summary(),
        "posterior": inferred,
        "larger_surveys": [forecast.summary() for forecast in forecasts],
    }
    run.save_figure("lenses", _plot_lenses(observe(range(min(SHOWN, len(sample)))), findings.maps, verdicts))
    run.save_figure("outlook", _plot_forecasts(posterior, known, forecasts, truth.log_m_hm))
    constants = {"shown": SHOWN, "surveys": SURVEYS, "least_information": LEAST_INFORMATION}
    write_report(run, "mock_survey.html", **summary, **constants, findings=findings, verdicts=verdicts, known=known)
    return summary


def _observe(sample: LensSample, truth: MassFunction, lenses: range) -> Observation:
    """Each of `lenses` with its one population."""
    randoms = {lens: np.random.default_rng(sample.key(Stream.SUBHALOES, lens)) for lens in lenses}
    rows = [draw_population(random, sample.hosts[lens], sample.haloes, truth) for lens, random in randoms.items()]
    seeds = [(int(random.integers(2**63)),) for random in randoms.values()]
    return sample.observe(sample.populated(lenses, rows, truth), seeds)


def _plot_lenses(images: Observation, maps: list[SensitivityMap], verdicts: list[Verdict]) -> Figure:
    """Each image with its map beside it, on the same piece of sky."""
    columns = min(_COLUMNS, len(images))
    rows = math.ceil(len(images) / columns)
    figure = Figure(figsize=(3 * columns + 1, 1.75 * rows + 0.4), layout="constrained")
    for i, (one, verdict) in enumerate(zip(maps[: len(images)], verdicts, strict=False)):
        left, right = (figure.add_subplot(rows, 2 * columns, 2 * i + side) for side in (1, 2))
        show_image(left, images[i])
        image = one.draw(right)
        limits = -2.1 * one.einstein_radius, 2.1 * one.einstein_radius
        left.set_title(one.name + (": detected" if verdict.detected else ""), fontsize=9, parse_math=False)
        right.set_title(f"θ$_\\mathrm{{E}}$ = {one.einstein_radius:.2f}″", fontsize=9)
        for axes in (left, right):
            axes.set(xlim=limits, ylim=limits)
            axes.axis("off")
    label = "Lightest detectable\nlog$_{10}$ M$_\\mathrm{max}$/M$_\\odot$"
    figure.colorbar(image, ax=figure.axes, extend="max", label=label, pad=0.01)
    return figure


def _plot_forecasts(
    marginalised: Posterior, known: Posterior, forecasts: list[SimulatedSurveys], truth: float | None
) -> Figure:
    figure = Figure(figsize=(12, 3.8), layout="constrained")
    first, *others = figure.subplots(1, 1 + len(forecasts))
    draw_posteriors(first, {"f$_\\mathrm{sub}$ marginalised": marginalised, "f$_\\mathrm{sub}$ known": known}, truth)
    first.set_title("This survey")
    first.legend(fontsize=9)
    for axes, forecast in zip(others, forecasts, strict=True):
        forecast.draw(axes, truth)
    return figure

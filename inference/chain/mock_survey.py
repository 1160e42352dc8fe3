"""The whole chain on mock lenses, whose subhaloes are drawn from a known truth."""

import math
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from detector.detection_table import Verdict, Verdicts, verdicts_in
from inference.chain.report import write_report
from inference.commands import describe_posterior, store_posterior
from inference.likelihoods.rate_factor import RateFactor
from inference.posterior.half_mode import Posterior, draw_posteriors
from inference.posterior.inference import infer_half_mode_mass
from inference.simulated_surveys import SURVEYS, SimulatedSurveys
from sensitivity.commands import stored_trials
from sensitivity.maps.map import Exposure, SensitivityMap
from sensitivity.maps.survey import SHOWN
from sensitivity.samples.sample import LensSample
from sensitivity.samples.selection import Selection
from simlens.dark_matter.mass_function import MassFunction
from simlens.lensing.scene import Scene
from simlens.observing.figures import show_image
from simlens.observing.observation import Observation
from simlens.runtime.devices import batch_size
from simlens.runtime.results import Figure
from simlens.runtime.runs import Run
from simlens.runtime.seeds import Stream

_LARGER_SURVEYS = (100, 1000)
_COLUMNS = 4


def run_mocks(run: Run, selection: Selection, sample: LensSample, truth: MassFunction) -> dict[str, Any]:
    """Store every result and the report, and give the summary."""
    detector, size = selection.detector, batch_size(sample.device, 100, 2000)
    found = run.shards.gather(
        "survey", len(sample), size, lambda rows: vars(sample.judge(detector, *_skies(sample, truth, rows)))
    )
    labels = {"name": np.array(sample.names), "identity": np.array([one.identity for one in sample.lenses])}
    labels["dark_matter"] = np.full(len(sample), sample.dark_matter.label)
    verdicts = Verdicts(list(verdicts_in([found | labels], detector.fingerprint)))
    verdicts.save(run.path / "detections.csv")
    trials = stored_trials(run, selection, sample)
    posterior, known = (infer_half_mode_mass(verdicts, trials, f_sub=f_sub) for f_sub in (None, truth.f_sub))
    store_posterior(run, posterior, truth.log_m_hm)

    exposure, factor = Exposure.of(trials.maps), RateFactor.of(trials.excess, truth.shape)
    random = np.random.default_rng(sample.key(Stream.SURVEY))
    forecasts = [SimulatedSurveys.simulate(exposure, size, truth, factor, random) for size in _LARGER_SURVEYS]
    summary = trials.summary() | {
        "truth": {"log_m_hm": truth.log_m_hm, "f_sub": truth.f_sub},
        "detector": detector.summary(),
        "posterior": describe_posterior(posterior, exposure, None, truth.shape),
        "larger_surveys": [asdict(forecast.row) for forecast in forecasts],
    }
    scene, seeds = _skies(sample, truth, range(min(SHOWN, len(sample))))
    run.save_figure("lenses", _plot_lenses(sample.observe(scene, seeds.tolist()), trials.maps, verdicts))
    run.save_figure("outlook", _plot_forecasts(posterior, known, forecasts, truth.log_m_hm))
    write_report(
        run, "mock_survey.html", **summary, shown=SHOWN, surveys=SURVEYS, trials=trials, verdicts=verdicts, known=known
    )
    return summary | {"message": f"{verdicts} {posterior}"}


def _skies(sample: LensSample, truth: MassFunction, lenses: range) -> tuple[Scene, np.ndarray]:
    """Each of `lenses` with its one population, and the seeds of their noise."""
    randoms = {lens: np.random.default_rng(sample.key(Stream.SUBHALOES, lens)) for lens in lenses}
    rows = [sample.population(lens, truth, random) for lens, random in randoms.items()]
    return sample.populated(lenses, rows, truth), np.array([[random.integers(2**63)] for random in randoms.values()])


def _plot_lenses(images: Observation, maps: Sequence[SensitivityMap], verdicts: Sequence[Verdict]) -> Figure:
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

"""`report.html`: one self-contained page on a whole run."""

import base64
import math
from dataclasses import dataclass
from typing import Any

import jinja2
from matplotlib.figure import Figure

from detector.detection_table import Verdict
from inference.outlook import SURVEYS, Outlook
from inference.posterior import LEAST_INFORMATION, Posterior, draw_posteriors
from sensitivity.excess import Excess
from sensitivity.maps import SensitivityMap
from simlens import __version__
from simlens.figures import show_image
from simlens.observation import Observation
from simlens.runs import Run
from simlens.storage import atomic

_COLUMNS = 4


@dataclass(frozen=True)
class Findings:
    """What a report shows."""

    summary: dict[str, Any]
    images: Observation
    """Of the first few lenses."""
    maps: list[SensitivityMap]
    verdicts: list[Verdict]
    excess: Excess
    posterior: Posterior
    posterior_known_f_sub: Posterior
    outlooks: list[Outlook]


def write_report(run: Run, findings: Findings) -> None:
    """Draw the report's own figures, and embed them with those that the stages stored."""
    run.save_figure("lenses", _plot_lenses(findings))
    run.save_figure("outlook", _plot_outlook(findings))
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("inference", ""), autoescape=True, undefined=jinja2.StrictUndefined
    )
    environment.filters["measured"] = _measured
    page = environment.get_template("report.html").render(
        findings.summary,
        findings=findings,
        name=run.name,
        version=__version__,
        surveys=SURVEYS,
        least_information=LEAST_INFORMATION,
        image=lambda name: (
            "data:image/png;base64," + base64.b64encode((run.path / f"{name}.png").read_bytes()).decode()
        ),
    )
    with atomic(run.path / "report.html") as scratch:
        scratch.write_text(page, encoding="utf-8")


def _measured(value: float | None, error: float | None, decimals: int = 2) -> str:
    if value is None or error is None or math.isnan(value + error):
        return "–"
    return f"{value:.{decimals}f} ± {error:.{decimals}f}"


def _plot_lenses(findings: Findings) -> Figure:
    """Each image with its map beside it, on the same piece of sky."""
    count = len(findings.images)
    columns = min(_COLUMNS, count)
    rows = math.ceil(count / columns)
    figure = Figure(figsize=(3 * columns + 1, 1.75 * rows + 0.4), layout="constrained")
    for i, (one, verdict) in enumerate(zip(findings.maps[:count], findings.verdicts, strict=False)):
        left, right = (figure.add_subplot(rows, 2 * columns, 2 * i + side) for side in (1, 2))
        show_image(left, findings.images[i])
        image = one.draw(right)
        limits = -2.1 * one.einstein_radius, 2.1 * one.einstein_radius
        left.set_title(one.name + (": detected" if verdict.detected else ""), fontsize=9, parse_math=False)
        right.set_title(f"θ$_\\mathrm{{E}}$ = {one.einstein_radius:.2f}″", fontsize=9)
        for axes in (left, right):
            axes.set(xlim=limits, ylim=limits)
            axes.axis("off")
    figure.colorbar(
        image,
        ax=figure.axes,
        extend="max",
        label="Lightest detectable\nlog$_{10}$ M$_\\mathrm{max}$/M$_\\odot$",
        pad=0.01,
    )
    return figure


def _plot_outlook(findings: Findings) -> Figure:
    truth = findings.summary["truth"]["log_m_hm"]
    figure = Figure(figsize=(12, 3.8), layout="constrained")
    first, *others = figure.subplots(1, 1 + len(findings.outlooks))
    curves = {
        "f$_\\mathrm{sub}$ marginalised": findings.posterior,
        "f$_\\mathrm{sub}$ known": findings.posterior_known_f_sub,
    }
    draw_posteriors(first, curves, truth)
    first.set_title(f"This survey: {findings.summary['posterior']['lenses']} lenses")
    first.legend(fontsize=9)
    for axes, outlook in zip(others, findings.outlooks, strict=True):
        outlook.draw(axes, truth)
    return figure

"""`report.html`: one self-contained page on a whole run."""

import base64
import math
from typing import Any

import jinja2

from detector.statuses import advice
from inference.posterior.half_mode import LEAST_INFORMATION
from simlens import __version__
from simlens.runtime.runs import Run
from simlens.runtime.storage import atomic


def write_report(run: Run, template: str, **values: Any) -> None:
    """Fill in one of `templates/`, which embeds the figures that the run has stored."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("inference.chain"), autoescape=True, undefined=jinja2.StrictUndefined
    )
    environment.filters |= {"measured": _measured, "advice": advice}

    def image(name: str) -> str:
        return "data:image/png;base64," + base64.b64encode((run.path / f"{name}.png").read_bytes()).decode()

    environment.globals |= {
        "name": run.name,
        "version": __version__,
        "image": image,
        "least_information": LEAST_INFORMATION,
    }
    with atomic(run.path / "report.html") as scratch:
        page = environment.get_template(template).stream(values)
        page.dump(str(scratch), "utf-8")


def _measured(value: float | None, error: float | None, decimals: int = 2) -> str:
    if value is None or error is None or math.isnan(value + error):
        return "–"
    return f"{value:.{decimals}f} ± {error:.{decimals}f}"

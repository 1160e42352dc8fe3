"""The `posterior` command."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from detector.detection_table import read_verdicts
from inference.inputs import check_detector, join, read_rate_factor
from inference.likelihood import F_SUB_PRIOR, RateFactor, Survey
from inference.posterior import Posterior, plot_posteriors
from sensitivity.maps import Exposure, read_maps
from sensitivity.pseudo_mass import PseudoMassFunction
from simlens.generator import Seed
from simlens.mass_function import DESCRIPTION
from simlens.runs import Run, RunSettings, open_run
from simlens.settings import PathText, parse, settings

log = logging.getLogger("simlens")


@settings
class PosteriorSettings(RunSettings):
    """Keys of `simlens posterior`."""

    sensitivity: PathText
    detections: PathText
    excess: PathText | None = None
    """An `excess.csv`, whose measured excess is then the population term."""
    pseudo_mass_function: PathText | None = None
    """A `pseudo_mass_function.json`, for the paper's population term instead."""
    f_sub: Annotated[float, Field(gt=0, le=1)] | None = None
    """A number fixes it; None marginalises it."""
    seed: Seed = 0
    """Accepted like everywhere else. The posterior is integrated, not sampled."""

    def __post_init__(self) -> None:
        if self.excess and self.pseudo_mass_function:
            raise ValueError("excess and pseudo_mass_function are two forms of the population term: give one")


def posterior(**keys: Any) -> Path:
    """Infer the half-mode mass and give the path of `posterior.csv`. Keywords: `PosteriorSettings`."""
    config = parse(PosteriorSettings, keys)
    survey, left_out = join(Exposure.of(read_maps(config.sensitivity)), read_verdicts(config.detections))
    term: RateFactor | PseudoMassFunction | None = None
    if config.excess:
        term = read_rate_factor(config.excess, survey.exposure)
    if config.pseudo_mass_function:
        term = PseudoMassFunction.load(config.pseudo_mass_function)
        check_detector(survey.exposure, [term.fingerprint], "pseudo-mass function")
    names = config.sensitivity, config.detections, config.excess, config.pseudo_mass_function
    with open_run("posterior", config, [Path(name) for name in names if name]) as run:
        summary = infer(run, survey, left_out, config.f_sub, term)[1]
        run.save_summary(summary)
        if left_out:
            log.warning(f"{len(left_out):,} lenses are left out: summary.json says why.")
        log.warning(summary["message"])
        return run.path / "posterior.csv"


def infer(
    run: Run,
    survey: Survey,
    left_out: Mapping[str, str],
    f_sub: float | None,
    term: RateFactor | PseudoMassFunction | None,
    truth: float | None = None,
) -> tuple[Posterior, dict[str, Any]]:
    """Store the posterior and its figure, and give it with its summary."""
    best = plain = Posterior(survey.log_likelihood(f_sub))
    curves = {"Without the population term": plain}
    if term is not None:
        best = Posterior(survey.log_likelihood(f_sub, term))
        curves = {"With the population term": best} | curves
    best.save(run.path / "posterior.csv", plain)
    run.save_figure("posterior", plot_posteriors(curves, truth))
    stated = {
        name: sorted({str(header[keyword]) for header in survey.exposure.headers if keyword in header})
        for name, keyword in (
            ("mass_definition", "MASSDEF"),
            ("concentration", "CONCREL"),
            ("cosmology", "COSMO"),
        )
    }
    return best, best.summary() | {
        "lenses": len(survey.detected),
        "detections": int(survey.detected.sum()),
        "f_sub": f_sub or f"log-uniform on {F_SUB_PRIOR[0]:g}-{F_SUB_PRIOR[1]:g}",
        "population_term": None
        if term is None
        else "excess"
        if isinstance(term, RateFactor)
        else "pseudo_mass_function",
        "without_population": plain.summary(),
        "mass_function": DESCRIPTION,
        **stated,
        "left_out": dict(left_out),
    }

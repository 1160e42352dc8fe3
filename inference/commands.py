"""The `posterior` command."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field

from detector.detection_table import read_verdicts
from inference.inputs import check_detector, join, read_rate_factor
from inference.likelihoods.models import F_SUB_PRIOR, model_index
from inference.likelihoods.rate_factor import RateFactor
from inference.likelihoods.survey import Survey, Term
from inference.posterior.half_mode import FORMAT_VERSION, Posterior, plot_posteriors
from inference.posterior.power_law import PowerLawPosterior
from sensitivity.excess.scores import ScoreModel
from sensitivity.maps.map import Exposure, read_maps
from sensitivity.pseudo_mass import PseudoMassFunction
from simlens.dark_matter.mass_function import describe_shape
from simlens.runtime.errors import InputError
from simlens.runtime.runs import Run, RunSettings, open_run
from simlens.runtime.seeds import Seed
from simlens.runtime.settings import PathText, parse, settings
from simlens.runtime.tables import write_columns

log = logging.getLogger("simlens")
_TERMS: dict[type, str] = {RateFactor: "excess", PseudoMassFunction: "pseudo_mass_function", ScoreModel: "score_model"}
_COMPARED = (8, 9, 10)
"""The log M_hm at which odds against CDM are quoted."""


@settings
class PosteriorSettings(RunSettings):
    """Keys of `simlens posterior`."""

    sensitivity: PathText
    detections: PathText
    excess: PathText | None = None
    """An `excess.csv`, whose measured excess is then the population term."""
    pseudo_mass_function: PathText | None = None
    """A `pseudo_mass_function.json`, for the paper's population term instead."""
    score_model: PathText | None = None
    """A `score_model.json`, to use each lens's score and not only its verdict."""
    mass_function: Literal["half_mode", "power_law"] = "half_mode"
    """`power_law` gives Vegetti et al.'s f and α, from the results of `simlens imaging`."""
    heaviest: Annotated[float, Field(ge=4e9, le=1e11)] = 4e10
    """M☉, where the power law ends. The paper's ends at 4e9."""
    f_sub: Annotated[float, Field(gt=0, le=1)] | None = None
    """A number fixes it; None marginalises it."""
    seed: Seed = 0
    """Accepted like everywhere else. The posterior is integrated, not sampled."""

    def __post_init__(self) -> None:
        if len(self.input_files()) > 3:
            raise ValueError(f"{', '.join(_TERMS.values())} are forms of the population term: give one")
        if self.mass_function == "power_law" and (self.f_sub or len(self.input_files()) > 2):
            raise ValueError("mass_function=power_law takes no f_sub and no population term")

    def input_files(self) -> list[Path]:
        names = self.sensitivity, self.detections, self.excess, self.pseudo_mass_function, self.score_model
        return [Path(name) for name in names if name]

    def term(self, survey: Survey) -> Term | None:
        if self.excess:
            return read_rate_factor(self.excess, survey.exposure)
        term: PseudoMassFunction | ScoreModel
        if self.pseudo_mass_function:
            term = PseudoMassFunction.load(self.pseudo_mass_function)
        elif self.score_model:
            term = ScoreModel.load(self.score_model)
            if survey.score is None or np.isnan(survey.score).any():
                raise InputError(f"score_model needs a score for every lens, and {self.detections} lacks some.")
        else:
            return None
        check_detector(survey.exposure.headers, [term.fingerprint], _TERMS[type(term)])
        return term


def posterior(**keys: Any) -> Path:
    """Infer the mass function and give the path of `posterior.csv`. Keywords: `PosteriorSettings`."""
    config = parse(PosteriorSettings, keys)
    maps, verdicts = read_maps(config.sensitivity), read_verdicts(config.detections)
    if config.mass_function == "power_law":
        result, left_out = PowerLawPosterior.of(list(maps), verdicts, config.heaviest)
    else:
        survey, left_out = join(Exposure.of(maps), verdicts)
        term = config.term(survey)
    with open_run("posterior", config, config.input_files()) as run:
        if config.mass_function == "power_law":
            result.save(run.path / "posterior.csv")
            run.save_figure("posterior", result.plot())
            summary = result.summary() | {"left_out": left_out}
        else:
            summary = infer(run, survey, left_out, config.f_sub, term)[1]
        run.save_summary(summary)
    if left_out:
        log.warning(f"{len(left_out):,} lenses are left out: summary.json says why.")
    if config.mass_function == "half_mode" and term is None:
        log.warning("No population term was given: excess= adds the one that `simlens excess` measures.")
    return run.path / "posterior.csv"


def infer(
    run: Run,
    survey: Survey,
    left_out: Mapping[str, str],
    f_sub: float | None,
    term: Term | None,
    truth: float | None = None,
) -> tuple[Posterior, dict[str, Any]]:
    """Store the posterior and its figure, and give it with its summary."""
    best = plain = Posterior(survey.log_likelihood(f_sub))
    curves = {"Without the population term": plain}
    if term is not None:
        best = Posterior(survey.log_likelihood(f_sub, term))
        curves = {"With the population term": best} | curves
    best.save(run.path / "posterior.csv", plain)
    if f_sub is None:
        best.save_joint(run.path / "joint_posterior.csv")
    models = [model_index(mass) for mass in _COMPARED]
    cold, *warm = survey.contributions(f_sub or 0.01, term, [0, *models])
    columns = {f"log_odds_1e{mass}_vs_cdm": each - cold for mass, each in zip(_COMPARED, warm, strict=True)}
    labels = {"name": survey.exposure.names, "detected": survey.detected}
    write_columns(run.path / "contributions.csv", labels | columns, FORMAT_VERSION)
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
        "log_odds_vs_cdm": {
            f"1e{mass}": best.log_odds_vs_cdm[i - 1] for mass, i in zip(_COMPARED, models, strict=True)
        },
        "lenses": len(survey.detected),
        "detections": int(survey.detected.sum()),
        "f_sub": f_sub or f"log-uniform on {F_SUB_PRIOR[0]:g}-{F_SUB_PRIOR[1]:g}",
        "population_term": _TERMS.get(type(term)),
        "without_population": plain.summary(),
        "mass_function": describe_shape("lovell2020"),
        **stated,
        "left_out": dict(left_out),
    }

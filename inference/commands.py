"""The `posterior` command."""

import logging
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from detector.detection_table import read_verdicts
from inference.inputs import join, read_rate_factor
from inference.likelihoods.models import F_SUB_PRIOR, model_index
from inference.likelihoods.survey import Likelihood, MapsAlone, Survey
from inference.posterior.half_mode import COMPARED, FORMAT_VERSION, Posterior
from inference.posterior.inference import FSub, likelihood_of, posterior_of
from inference.posterior.power_law import PowerLawPosterior, infer_power_law
from sensitivity.excess.scores import ScoreModel
from sensitivity.maps import Exposure, read_maps
from sensitivity.pseudo_mass import PseudoMassFunction
from simlens.dark_matter.mass_function import SHAPE_NEEDS, Shape, describe_shape, shape_fingerprint
from simlens.runtime.runs import Run, RunSettings, open_run
from simlens.runtime.seeds import Seed
from simlens.runtime.settings import PathText, parse, settings
from simlens.runtime.tables import write_columns
from simlens.runtime.user_parts import user_part

log = logging.getLogger("simlens")
_STATED = {"mass_definition": "MASSDEF", "concentration": "CONCREL", "cosmology": "COSMO"}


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
    mass_function: Annotated[Any, user_part(["half_mode", "power_law"], SHAPE_NEEDS, shape_fingerprint)] = "half_mode"
    """Or `power_law`, for Vegetti et al.'s f and α from the results of `simlens imaging`. Or a shape of your own."""
    heaviest: Annotated[float, Field(ge=4e9, le=1e11)] = 4e10
    """M☉, where the power law ends. The paper's ends at 4e9."""
    f_sub: FSub | None = None
    """A number fixes it; None marginalises it."""
    seed: Seed = 0
    """Accepted like everywhere else. The posterior is integrated, not sampled."""

    def __post_init__(self) -> None:
        if len(self.input_files()) > 3:
            raise ValueError("excess, pseudo_mass_function, score_model are forms of the population term: give one")
        if self.mass_function == "power_law" and (self.f_sub or len(self.input_files()) > 2):
            raise ValueError("mass_function=power_law takes no f_sub and no population term")

    def input_files(self) -> list[Path]:
        names = self.sensitivity, self.detections, self.excess, self.pseudo_mass_function, self.score_model
        return [Path(name) for name in names if name]

    @property
    def shape(self) -> Shape:
        return "lovell2020" if isinstance(self.mass_function, str) else self.mass_function

    def likelihood(self, survey: Survey) -> Likelihood:
        if self.excess:
            return read_rate_factor(self.excess, survey.exposure, self.shape)
        if self.pseudo_mass_function:
            return likelihood_of(PseudoMassFunction.load(self.pseudo_mass_function), survey)
        return likelihood_of(ScoreModel.load(self.score_model), survey) if self.score_model else MapsAlone()


def posterior(**keys: Any) -> Path:
    """Infer the mass function and give the path of `posterior.csv`. Keywords: `PosteriorSettings`."""
    config = parse(PosteriorSettings, keys)
    maps, verdicts = read_maps(config.sensitivity), read_verdicts(config.detections)
    result: Posterior | PowerLawPosterior
    if config.mass_function == "power_law":
        result = infer_power_law(verdicts, maps, config.heaviest)
        summary = result.summary()
    else:
        survey, left_out = join(Exposure.of(maps), verdicts, config.shape)
        result = posterior_of(survey, config.likelihood(survey), config.f_sub, left_out)
        summary = describe_posterior(result, survey.exposure, config.f_sub, config.shape)
    with open_run("posterior", config, config.input_files()) as run:
        if not run.finished("posterior.csv"):
            store_posterior(run, result)
            run.save_summary(summary)
    if result.left_out:
        log.warning(f"{len(result.left_out):,} lenses are left out: summary.json says why.")
    return run.path / "posterior.csv"


def store_posterior(run: Run, result: Posterior | PowerLawPosterior, truth: float | None = None) -> None:
    """Write the tables and the figure of either kind of posterior."""
    result.save(run.path / "posterior.csv")
    run.save_figure("posterior", result.plot(truth) if isinstance(result, Posterior) else result.plot())
    if isinstance(result, Posterior) and result.contributions is not None:
        write_columns(run.path / "contributions.csv", result.contributions.columns, FORMAT_VERSION)


def describe_posterior(result: Posterior, exposure: Exposure, f_sub: float | None, shape: Shape) -> dict[str, Any]:
    """All that `summary.json` says of it."""
    assert result.contributions is not None
    stated = {
        name: sorted({str(header[keyword]) for header in exposure.headers if keyword in header})
        for name, keyword in _STATED.items()
    }
    return result.summary() | {
        "log_odds_vs_cdm": {f"1e{mass}": result.log_odds_vs_cdm[model_index(mass) - 1] for mass in COMPARED},
        "lenses": len(result.contributions.names),
        "detections": int(result.contributions.detected.sum()),
        "f_sub": f_sub or f"log-uniform on {F_SUB_PRIOR[0]:g}-{F_SUB_PRIOR[1]:g}",
        "population_term": result.population_term,
        "without_population": (result.without_population or result).summary(),
        "mass_function": describe_shape(shape),
        **stated,
        "left_out": dict(result.left_out),
    }

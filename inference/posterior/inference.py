"""From verdicts and sensitivity maps to a posterior on the half-mode mass."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field

from detector.detection_table import Verdict
from inference.inputs import check_dark_matter, check_detector, check_shape, join
from inference.likelihoods.models import model_index
from inference.likelihoods.pseudo_masses import PseudoMassLikelihood
from inference.likelihoods.rate_factor import RateFactor
from inference.likelihoods.scores import ScoreLikelihood
from inference.likelihoods.survey import Likelihood, MapsAlone, Survey
from inference.posterior.half_mode import COMPARED, Contributions, Posterior
from sensitivity.excess.scores import ScoreModel
from sensitivity.maps.map import Exposure, SensitivityMap
from sensitivity.pseudo_mass import PseudoMassFunction
from sensitivity.trials import PopulationTrials
from simlens.dark_matter.mass_function import Shape
from simlens.runtime.errors import InputError
from simlens.runtime.settings import parse, settings

FSub = Annotated[float, Field(gt=0, le=1)]


@settings
class InferenceSettings:
    """How a posterior is formed."""

    f_sub: FSub | None = None
    """A number fixes the mass fraction in subhaloes, and None marginalises it."""
    likelihood: Literal["excess", "pseudo_mass_function", "score_model"] = "excess"
    """Which result of the trials stands for the joint effect of undetectable haloes."""
    mass_function: Shape | None = None
    """By default that of the trials."""


def infer_half_mode_mass(
    verdicts: Sequence[Verdict], sensitivity: PopulationTrials | Iterable[SensitivityMap], **keys: Any
) -> Posterior:
    """The posterior on the half-mode mass, from what was detected and what could have been.

    `sensitivity` is the result of `run_trials`, which holds the maps too. Maps alone give a posterior but no limit.
    Further keywords are `f_sub`, `likelihood` and `mass_function`: see `InferenceSettings`.
    """
    config = parse(InferenceSettings, keys)
    if not isinstance(sensitivity, PopulationTrials):
        if "likelihood" in keys:
            raise InputError(f"likelihood={config.likelihood} needs the result of run_trials(), not only maps.")
        survey, left_out = join(Exposure.of(sensitivity), verdicts, config.mass_function or "lovell2020")
        return posterior_of(survey, MapsAlone(), config.f_sub, {**left_out, **getattr(sensitivity, "left_out", {})})
    shape = config.mass_function or sensitivity.shape
    check_shape(sensitivity.excess.mass_function, shape)
    survey, left_out = join(Exposure.of(sensitivity.maps), verdicts, shape)
    check_dark_matter(survey.exposure, [sensitivity.excess.dark_matter], "trials")
    fitted = None if config.likelihood == "excess" else getattr(sensitivity, config.likelihood)
    likelihood = RateFactor.of(sensitivity.excess, shape) if fitted is None else likelihood_of(fitted, survey)
    return posterior_of(survey, likelihood, config.f_sub, {**left_out, **sensitivity.maps.left_out})


def likelihood_of(fitted: PseudoMassFunction | ScoreModel, survey: Survey) -> Likelihood:
    """From what was `fitted` to trials, once it is known to suit `survey`."""
    is_scores = isinstance(fitted, ScoreModel)
    what = "score_model" if is_scores else "pseudo_mass_function"
    check_detector(survey.exposure.headers, [fitted.fingerprint], what)
    check_dark_matter(survey.exposure, [fitted.dark_matter], what)
    if is_scores and (survey.score is None or np.isnan(survey.score).any()):
        raise InputError("score_model needs a score for every lens, and the detections lack some.")
    return ScoreLikelihood(fitted) if isinstance(fitted, ScoreModel) else PseudoMassLikelihood(fitted)


def posterior_of(survey: Survey, likelihood: Likelihood, f_sub: float | None, left_out: Mapping[str, str]) -> Posterior:
    """With each lens's contribution, and the posterior from the maps alone beside it."""
    joint, term = likelihood.of_survey(survey, f_sub), likelihood.population_term
    alone = Posterior(survey.log_likelihood(f_sub), None) if term else None
    each = likelihood.of_each_lens(survey, f_sub or 0.01, [0, *map(model_index, COMPARED)])
    contributions = Contributions(survey.exposure.names, survey.detected, each[1:] - each[0])
    return Posterior(joint, term, alone, contributions, left_out, survey.exposure.dark_matter)

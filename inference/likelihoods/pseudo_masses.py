"""The likelihood of verdicts with O'Riordan's population term: the pseudo-mass function."""

from dataclasses import dataclass

import numpy as np

from inference.likelihoods.models import f_sub_nodes
from inference.likelihoods.survey import Survey, binned
from sensitivity.pseudo_mass import PseudoMassFunction, population_counts

_SAMPLES = 64


@dataclass(frozen=True)
class PseudoMassLikelihood:
    """Each lens expects μ_pop further haloes, in proportion to its mass."""

    function: PseudoMassFunction
    population_term = "pseudo_mass_function"

    def of_survey(self, survey: Survey, f_sub: float | None) -> np.ndarray:
        nodes, samples = f_sub_nodes(f_sub, survey.detections), self.function.samples
        extras = population_counts(samples[:: max(1, len(samples) // _SAMPLES)], survey.models)
        return binned(
            np.stack([survey.of_verdicts(_boosted(survey, one), nodes.reshape(1, -1)) for one in extras]), nodes
        )

    def of_each_lens(self, survey: Survey, f_sub: float, chosen: list[int]) -> np.ndarray:
        extra = population_counts(self.function.samples, survey.models).mean(0)
        return survey.of_each_verdict((f_sub * _boosted(survey, extra) + survey.field_counts)[chosen])


def _boosted(survey: Survey, extra: np.ndarray) -> np.ndarray:
    return np.maximum(survey.counts + np.outer(extra, survey.exposure.host_mass), 0)

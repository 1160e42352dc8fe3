"""The likelihood of each lens's score, which says more than its verdict."""

import math
from dataclasses import dataclass

import numpy as np

from inference.likelihoods.models import f_sub_nodes
from inference.likelihoods.survey import CHUNK, Survey, binned, log_chance
from sensitivity.excess.scores import ScoreModel
from simlens.runtime.errors import InputError


@dataclass(frozen=True)
class ScoreLikelihood:
    """Under a `ScoreModel`, whose refits give its error."""

    model: ScoreModel
    population_term = "score_model"

    def of_survey(self, survey: Survey, f_sub: float | None) -> np.ndarray:
        level, nodes = self._levels(survey), f_sub_nodes(f_sub, survey.detections)
        powers = nodes.ravel() ** np.arange(3)[:, None]
        total = np.zeros((len(self.model.weights), len(survey.models), nodes.size))
        for some in np.array_split(np.arange(len(level)), math.ceil(len(level) / (8 * CHUNK))):
            own, higher = self.model.rates(survey.exposure.select(some), survey.models, level[some])
            total -= np.tensordot(higher @ survey.weights[some], powers, (0, 0))
            raised = level[some] > 0
            for refit, rates in enumerate(own[..., raised].swapaxes(0, 1)):
                total[refit] += survey.weights[some][raised] @ log_chance(np.tensordot(rates, powers, (0, 0)))
        return binned(total, nodes)

    def of_each_lens(self, survey: Survey, f_sub: float, chosen: list[int]) -> np.ndarray:
        level = self._levels(survey)
        own, higher = (
            np.tensordot(f_sub ** np.arange(3), rates.mean(1), 1)
            for rates in self.model.rates(survey.exposure, [survey.models[i] for i in chosen], level)
        )
        return np.where(level > 0, log_chance(own), 0) - higher

    def _levels(self, survey: Survey) -> np.ndarray:
        if survey.score is None:
            raise InputError("A score model needs each lens's score.")
        return self.model.level(survey.score)

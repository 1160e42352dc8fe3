"""Do the intervals hold the truth? Mock surveys made of the detector's own outputs in trials held out from the fits."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from inference.likelihoods.models import LOG_M_HM, model_index
from inference.likelihoods.pseudo_masses import PseudoMassLikelihood
from inference.likelihoods.rate_factor import RateFactor
from inference.likelihoods.scores import ScoreLikelihood
from inference.likelihoods.survey import Likelihood, MapsAlone, Survey
from inference.posterior.half_mode import Posterior
from sensitivity.excess.measurement import Excess
from sensitivity.excess.scores import ScoreModel
from sensitivity.excess.trials import Trials
from sensitivity.maps.map import Exposure
from sensitivity.pseudo_mass import PseudoMassFunction


@dataclass(frozen=True)
class HeldOut:
    """Each likelihood as learned from the even trials, and the odd ones."""

    exposure: Exposure
    terms: dict[str, Likelihood]
    trials: dict[float | None, Trials]
    """By log M_hm, at the run's own f_sub."""

    @classmethod
    def of(cls, results: Sequence[Trials], exposure: Exposure) -> Self:
        seen, f_sub = [trials[::2] for trials in results], results[0].experiment.mass_function.f_sub
        excess = Excess.of(seen, exposure, "")
        terms: dict[str, Likelihood] = {
            "none": MapsAlone(),
            "excess": RateFactor.of(excess),
            "pseudo_mass_function": PseudoMassLikelihood(
                PseudoMassFunction.fit([excess.cold, *excess.of_kind("cutoff")], exposure, "", [0])
            ),
            "score_model": ScoreLikelihood(ScoreModel.learn(seen, exposure, "")),
        }
        unseen = {
            trials.experiment.mass_function.log_m_hm: trials[1::2]
            for trials in results
            if (trials.experiment.kind, trials.experiment.mass_function.f_sub) == ("mass_function", f_sub)
        }
        return cls(exposure, terms, unseen)

    def survey(self, log_m_hm: float, lenses: int, random: np.random.Generator) -> Survey:
        """Lenses drawn by weight from the two experiments whose half-mode masses are nearest."""
        masses = sorted(mass for mass in self.trials if mass is not None)
        shares = [np.interp(log_m_hm, masses, peak) for peak in np.eye(len(masses))]
        columns = []
        for mass, count in zip(masses, random.multinomial(lenses, shares), strict=True):
            trials = self.trials[mass]
            rows = random.choice(len(trials.lens), count, p=(weight := trials.weight * trials.kept) / weight.sum())
            columns.append((trials.lens[rows], trials.detected[rows], trials.score[rows]))
        lens, detected, score = map(np.concatenate, zip(*columns, strict=True))
        return Survey(self.exposure.select(lens), detected, score)

    def coverage(self, term: str, f_sub: float | None, lenses: int, surveys: int) -> tuple[float, float]:
        """The share of 90% intervals that hold a truth drawn from the prior, and the mean information gained."""
        random, covered, information = np.random.default_rng(lenses), [], []
        for truth in LOG_M_HM[0] + np.ptp(LOG_M_HM) * (np.arange(surveys) + random.random(surveys)) / surveys:
            posterior = Posterior(self.survey(truth, lenses, random).log_likelihood(f_sub, self.terms[term]))
            covered.append(posterior.quantile(0.05) < truth < posterior.quantile(0.95))
            information.append(posterior.information)
        return float(np.mean(covered)), float(np.mean(information))

    def expected_log_odds(self, term: str, log_m_hm: float) -> tuple[float, float]:
        """For the true one of CDM and `log_m_hm`, averaged over the two, from one image of each lens; and its error."""
        models, mean, variance = [0, model_index(log_m_hm)], 0.0, 0.0
        for sign, trials in ((0.5, self.trials[None]), (-0.5, self.trials[log_m_hm])):
            survey = Survey(self.exposure.select(trials.lens), trials.detected, trials.score)
            cold, warm = self.terms[term].of_each_lens(survey, trials.experiment.mass_function.f_sub, models)
            values = sign * trials.weight * trials.kept * (cold - warm) / len(cold)
            groups = [values[trials.stratum == stratum] for stratum in np.unique(trials.stratum)]
            mean, variance = mean + values.sum(), variance + sum(len(group) * group.var() for group in groups)
        return float(mean), float(np.sqrt(variance))

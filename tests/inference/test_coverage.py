"""The score likelihood, its coverage and forecasts, from an oracle's trials."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.special import logit

from inference.coverage import HeldOut
from inference.likelihoods.scores import ScoreLikelihood
from inference.likelihoods.survey import Survey
from sensitivity.excess.scores import ScoreModel
from sensitivity.maps.map import Exposure
from simlens import MassFunction
from tests.sensitivity.oracles import Oracle, oracle_sample, run_experiments, true_map


@pytest.fixture(scope="module")
def held_out():
    sample = oracle_sample(3)
    maps = [true_map(sample, lens) for lens in range(3)]
    results = run_experiments(
        sample, maps, Oracle(width=0.05), trials=12_000, half_mode_masses=[6, 8, 9, 10, 11], cutoffs=[9]
    )
    return HeldOut.of(results, Exposure.of(maps))


def test_the_score_model_predicts_unseen_trials_and_sums_to_one(held_out, tmp_path):
    held_out.terms["score_model"].model.save(tmp_path / "model.json")
    model, exposure = ScoreModel.load(tmp_path / "model.json"), held_out.exposure
    scores = np.append(model.edges[0] - 1, model.edges + 1e-9)
    for log_m_hm, index in ((None, 0), (10, 81)):
        trials = held_out.trials[log_m_hm]
        chances = np.exp(
            [
                ScoreLikelihood(model).of_each_lens(
                    Survey(exposure, np.zeros(3, bool), np.full(3, score)), 0.01, [index]
                )[0]
                for score in scores
            ]
        )
        np.testing.assert_allclose(chances.sum(0), 1)
        for level in range(1, len(scores)):
            seen, error = replace(trials, detected=model.level(trials.score) >= level).count()
            assert chances[level:].sum() == pytest.approx(seen, abs=3 * error)


def test_scores_below_the_threshold_add_evidence(held_out):
    (binary, error), (scored, _) = (held_out.expected_log_odds(term, 11) for term in ("excess", "score_model"))
    cold, warm = 1 - np.exp(-held_out.exposure.expected([MassFunction(), MassFunction(log_m_hm=11)]))
    divergence = ((cold - warm) * (logit(cold) - logit(warm))).sum() / 2
    assert binary == pytest.approx(divergence, abs=3 * error)
    assert scored > 5 * binary


@pytest.mark.parametrize(("term", "lenses"), [("excess", 300), ("score_model", 50)])
def test_intervals_from_held_out_trials_cover_the_truth_unless_f_sub_is_wrong(held_out, term, lenses):
    """A survey must say far less than the 400 trials that it is drawn from, or it would measure their noise."""
    covered, information = held_out.coverage(term, 0.01, lenses, 400)
    assert covered == pytest.approx(0.9, abs=3 * np.sqrt(0.9 * 0.1 / 400))
    assert information > 0.15, "the prior alone would cover the truth too"
    assert held_out.coverage(term, 0.02, 300, 30)[0] < 0.6

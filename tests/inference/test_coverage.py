"""The score likelihood, its coverage and forecasts, from an oracle's trials."""

import numpy as np
import pytest

from inference.coverage import HeldOut
from inference.likelihoods.scores import ScoreLikelihood
from inference.likelihoods.survey import Survey
from sensitivity.excess.scores import ScoreModel
from sensitivity.maps.map import Exposure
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
        for level in (1, 4):
            seen = np.mean(trials.weight * (model.level(trials.score) >= level))
            assert chances[level:].sum() == pytest.approx(seen, rel=0.25)


def test_scores_below_the_threshold_add_evidence(held_out):
    (binary, _), (scored, error) = (held_out.expected_log_odds(term, 11) for term in ("excess", "score_model"))
    assert scored > binary + error and binary > 0


@pytest.mark.parametrize("term", ["excess", "score_model"])
def test_intervals_from_held_out_trials_cover_the_truth(held_out, term):
    covered, information = held_out.coverage(term, 0.01, 300, 80)
    assert covered == pytest.approx(0.9, abs=0.1)
    assert information > 0.05

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sensitivity.excess.experiments import TrialSettings
from sensitivity.excess.trials import Design, Experiment
from simlens import MassFunction
from tests.sensitivity.oracles import Oracle, run_experiments, true_map


def test_strata_add_up_to_the_whole_population(sample):
    design = Design(Experiment("mass_function", MassFunction(0.05), 400), sample, [true_map(sample, 0)])
    np.testing.assert_allclose(design.weights.sum(0), 1)
    random = np.random.default_rng(0)
    counts = [np.mean([design.draw(stratum, 0, random).shape[1] for _ in range(100)]) for stratum in range(4)]
    mean = counts @ design.weights[:, 0]
    assert mean == pytest.approx(sample.host(0).mass * MassFunction(0.05).above(), rel=0.015)


def test_plain_trials_give_every_lens_the_same_share(sample):
    maps = [true_map(sample, lens) for lens in range(2)]
    cold, *_ = run_experiments(sample, maps, Oracle(), trials=400, sampling="plain", half_mode_masses=[], cutoffs=[])
    assert np.bincount(cold.lens) == pytest.approx([50, 50], abs=1)
    assert set(cold.weight) == {2}


@given(
    trials=st.integers(1000, 10**6),
    extra=st.integers(0, 10**5),
    cutoffs=st.sets(st.sampled_from([7, 8, 9]), min_size=1),
)
def test_the_experiments_spend_the_calls_that_were_asked_for(trials, extra, cutoffs):
    experiments = TrialSettings(trials=trials, cutoff_trials=extra, cutoffs=tuple(cutoffs)).experiments()
    assert sum(one.trials for one in experiments) == pytest.approx(trials + extra, abs=len(experiments))
    assert len({one.name for one in experiments}) == len(experiments)

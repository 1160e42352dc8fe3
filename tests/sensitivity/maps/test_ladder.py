import numpy as np
import pytest

from sensitivity.maps.labels import labelled
from sensitivity.maps.ladder import measure_ladder
from simlens.runtime.shards import Shards
from tests.sensitivity.oracles import Oracle, true_map


def test_the_papers_ladder_gives_an_unbiased_map(sample, tmp_path):
    oracle = Oracle(width=0.08)
    ladder = labelled(sample, 0, oracle, measure_ladder(Shards(tmp_path), sample, 0, oracle))
    truth = true_map(sample, 0)
    assert oracle.calls == 21 * np.sum(~np.isnan(truth.log_mass))
    assert (ladder.log_mass - np.where(truth.log_mass < 10.5, truth.log_mass, 0))[
        truth.log_mass < 10.5
    ].mean() == pytest.approx(0, abs=0.03)

import pytest

from inference.inputs import read_rate_factor
from sensitivity.maps.map import Exposure
from sensitivity.maps.survey import SensitivityMaps
from sensitivity.trials import PopulationTrials, run_trials
from simlens import InputError
from tests.sensitivity.oracles import Oracle, true_map


@pytest.mark.parametrize("offset", [1.2, 5])
def test_trials_on_nearly_blind_lenses_are_skipped_with_the_reason(sample, tmp_path, offset):
    oracle, maps = Oracle(), SensitivityMaps([true_map(sample, lens, offset) for lens in range(2)])
    run_trials(sample, maps, oracle).save(tmp_path)
    trials = PopulationTrials.load(tmp_path)
    assert oracle.calls == len(sample), "only the check that the detector suits the lenses"
    assert "skipped" in str(trials) and trials.pseudo_mass_function is None
    assert trials.excess.cold.expected == pytest.approx(maps.expected().sum(), rel=0.01)
    assert trials.summary()["excess"]["cdm"]["excess"] is None
    assert read_rate_factor(tmp_path / "excess.csv", Exposure.of(maps)).population_term is None


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"haloes": {"concentration_factor": 2}}, "another halo"),
        ({"detector": Oracle(fingerprint="b")}, "another detector"),
    ],
)
def test_trials_refuse_maps_that_were_made_otherwise(sample, change, cause):
    with pytest.raises(InputError, match=cause):
        run_trials(sample, SensitivityMaps([true_map(sample, 0)]), **{"detector": Oracle()} | change)

"""`import simlens as sl`."""

import subprocess
import sys

import numpy as np
import pytest
from astropy.table import Table

import simlens as sl
from inference.likelihoods.models import model_index
from inference.likelihoods.pseudo_masses import PseudoMassLikelihood
from inference.likelihoods.rate_factor import RateFactor
from inference.likelihoods.scores import ScoreLikelihood
from inference.likelihoods.survey import Survey
from sensitivity.maps import Exposure


def test_every_name_is_listed_loads_and_has_a_docstring():
    assert set(sl.__all__) <= set(dir(sl))
    for name in sl.__all__:
        assert not getattr(sl, name).__doc__.startswith(f"{name}("), name


def test_nothing_heavy_is_loaded_until_a_name_is_used():
    code = "import simlens, sys; dir(simlens); sys.exit(bool({'torch', 'numpy'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("empty"))
        mocks = sl.MockGenerator(log_m_hm=9)(2)
        verdicts, maps = sl.find_subhaloes(mocks), sl.map_sensitivity(mocks, calls=40)
        trials = sl.run_trials(mocks, maps, trials=40, half_mode_masses=[], cutoffs=[])
        posterior, forecast = sl.infer_half_mode_mass(verdicts, trials), sl.forecast_surveys(trials, lenses=10)
    assert not list(folder.iterdir())
    names = "mocks.h5", "detections.csv", "sensitivity.fits", "trials", "posterior.csv", "forecast.csv"
    return dict(zip(names, (mocks, verdicts, maps, trials, posterior, forecast), strict=True))


def test_each_result_shows_plots_saves_and_loads(results, tmp_path):
    for name, result in results.items():
        result.save(tmp_path / name)
        loaded = type(result).load(tmp_path / name)
        table = loaded.table()
        assert isinstance(table, Table) and str(loaded) == str(result)
        for column in result.table().itercols():
            if column.dtype.kind == "f":
                np.testing.assert_allclose(table[column.name], column, rtol=1e-5, atol=1e-12)
            else:
                assert table[column.name].tolist() == column.tolist()
        assert "<table" in loaded._repr_html_()
        assert loaded.plot()._repr_png_().startswith(b"\x89PNG")


def test_a_name_stays_text_in_a_notebook():
    assert "<b>" not in sl.Verdicts([sl.Verdict("<b>", "ok", False)])._repr_html_()


@pytest.mark.parametrize("likelihood", ["excess", "pseudo_mass_function", "score_model"])
def test_each_likelihood_can_be_chosen(results, likelihood):
    posterior = sl.infer_half_mode_mass(results["detections.csv"], results["trials"], likelihood=likelihood, f_sub=0.01)
    assert posterior.population_term == likelihood
    trials, verdicts = results["trials"], results["detections.csv"]
    chosen = {
        "excess": RateFactor.of(trials.excess),
        "pseudo_mass_function": PseudoMassLikelihood(trials.pseudo_mass_function),
        "score_model": ScoreLikelihood(trials.score_model),
    }[likelihood]
    survey = Survey(Exposure.of(trials.maps), verdicts.detected, np.array([verdict.score for verdict in verdicts]))
    np.testing.assert_allclose(posterior.joint, chosen.of_survey(survey, 0.01))
    cold, warm = chosen.of_each_lens(survey, 0.01, [0, model_index(9)])
    np.testing.assert_allclose(posterior.contributions.log_odds[1], warm - cold)


def test_verdicts_of_other_mocks_with_the_same_names_are_refused(results):
    others = sl.MockGenerator(population={"slope": (1.9, 2.0)})(2)
    with pytest.raises(sl.InputError, match="different lenses"):
        sl.infer_half_mode_mass(sl.find_subhaloes(others), results["sensitivity.fits"])

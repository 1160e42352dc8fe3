"""Each likelihood against its closed form, on lenses of unlike masses whose maps reach 1e9 M☉."""

import numpy as np
import pytest

from inference.likelihoods.models import model_index
from inference.likelihoods.pseudo_masses import PseudoMassLikelihood
from inference.likelihoods.scores import ScoreLikelihood
from inference.likelihoods.survey import MapsAlone, Survey
from sensitivity.excess.scores import ScoreModel
from sensitivity.maps.map import Exposure, SensitivityMap
from sensitivity.pseudo_mass import PseudoMassFunction, population_counts
from simlens import MassFunction

HOST_MASS, DETECTED = np.array([1e13, 1e14, 3e14]), np.array([False, True, False])
pytestmark = pytest.mark.parametrize("function", [MassFunction(0.01), MassFunction(0.03, 9)], ids=["cold", "warm"])


def maps(log_mass=9.0, **header):
    return [SensitivityMap(str(mass), np.full((10, 10), log_mass), 0.05, 1.0, mass, header) for mass in HOST_MASS]


def counts(function, log_mass=9.0):
    return np.array([one.expected(function) for one in maps(log_mass)])


def assert_chances(likelihood, survey, function, chances):
    index = 0 if function.log_m_hm is None else model_index(function.log_m_hm)
    np.testing.assert_allclose(likelihood.of_each_lens(survey, function.f_sub, [index])[0], np.log(chances), rtol=1e-6)
    assert likelihood.of_survey(survey, function.f_sub)[index] == pytest.approx(np.log(chances).sum(), rel=1e-6)


def test_a_lens_is_missed_if_no_halo_shows_and_no_false_positive_occurs(function):
    missed = np.exp(-counts(function)) * (1 - 0.2)
    survey = Survey(Exposure.of(maps(FPRATE=0.2)), DETECTED)
    assert_chances(MapsAlone(), survey, function, np.where(DETECTED, 1 - missed, missed))


def test_the_pseudo_mass_function_adds_haloes_in_proportion_to_each_lenss_mass(function):
    samples = np.array([[4e-3, 9.82, 1.04]])
    missed = np.exp(-counts(function) - HOST_MASS * population_counts(samples, [function]).item())
    likelihood = PseudoMassLikelihood(PseudoMassFunction(samples, np.ones(1), 100, "any"))
    assert_chances(likelihood, Survey(Exposure.of(maps()), DETECTED), function, np.where(DETECTED, 1 - missed, missed))


def test_the_highest_event_sets_the_score_and_light_haloes_act_in_pairs(function):
    """The features are 4 of the background, 8 bands of haloes from the lightest up, and their joint effect."""
    weights = np.zeros((1, 2, 13))
    weights[0, 0, :4], weights[0, 0, 12], weights[0, 1, 9:12] = 0.1, 0.7, 0.9
    in_bands = -np.diff([counts(function, 9 + margin) for margin in (-2, -1.4, -0.9, -0.5, -0.15)], axis=0)
    low, high = 0.1 + 0.7 * ([0.005, 0.03, 0.15, 0.5] @ in_bands) ** 2, 0.9 * counts(function, 9.2)
    by_level = [np.exp(-low - high), (1 - np.exp(-low)) * np.exp(-high), 1 - np.exp(-high)]
    survey = Survey(Exposure.of(maps()), DETECTED, np.array([-1, 5.0, 1]))
    likelihood = ScoreLikelihood(ScoreModel(np.array([0, 2.0]), weights, "any"))
    assert_chances(likelihood, survey, function, np.choose([0, 2, 1], by_level))

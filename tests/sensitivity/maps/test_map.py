import numpy as np
import pytest

from sensitivity.maps.map import Exposure, SensitivityMap, reach
from simlens import MassFunction


def test_expected_counts_follow_eq_2():
    one = SensitivityMap("a", np.array([[9.0, 10.0], [np.inf, np.nan]]), 0.05, 1.0, 1e12)
    per_pixel = 0.01 * 0.05**2 / (4 * np.pi) * 1e12 / ((1e11**0.1 - 1e6**0.1) / 0.1)
    expected = per_pixel * (1e9**-0.9 + 1e10**-0.9 - 2 * 1e11**-0.9) / 0.9
    assert one.expected(MassFunction()) == pytest.approx(expected, rel=1e-6)
    assert Exposure.of([one]).expected([MassFunction()]).item() == pytest.approx(expected, rel=1e-6)
    assert one.reach(9.5) == pytest.approx(1 / 3)


def test_an_exposure_counts_haloes_above_any_limit_and_margin():
    limits, margins = np.array([[8.123, 9.456], [10.789, np.inf]]), np.array([-0.5, 0, 0.7])
    exposure = Exposure.of([SensitivityMap("a", limits, 0.05, 1.0, 1e12)])
    per_pixel = 0.01 * 0.05**2 / (4 * np.pi) * 1e12 / ((1e11**0.1 - 1e6**0.1) / 0.1)
    lightest = 10 ** np.minimum(limits.reshape(4, 1) + margins, 11)
    expected = per_pixel * (lightest**-0.9 - 1e11**-0.9).sum(0) / 0.9
    np.testing.assert_allclose(exposure.above([MassFunction()], margins)[0, 0, 0], expected, rtol=2e-4)


def test_the_reach_of_several_maps_is_a_share_of_their_area():
    fine = SensitivityMap("fine", np.array([[9.0, 10.0], [np.inf, np.nan]]), 0.05, 1.0, 1e12)
    coarse = SensitivityMap("coarse", np.array([[9.5]]), 0.1, 1.0, 1e12)
    np.testing.assert_allclose(reach([fine, coarse], np.array([8, 9, 9.5, 11])), np.array([0, 1, 5, 6]) / 7)

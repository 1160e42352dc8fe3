import numpy as np
import pytest

from sensitivity.maps.map import Exposure, SensitivityMap
from simlens import MassFunction


def test_expected_counts_follow_eq_2():
    one = SensitivityMap("a", np.array([[9.0, 10.0], [np.inf, np.nan]]), 0.05, 1.0, 1e12)
    per_pixel = 0.01 * 0.05**2 / (4 * np.pi) * 1e12 / ((1e11**0.1 - 1e6**0.1) / 0.1)
    expected = per_pixel * (1e9**-0.9 + 1e10**-0.9 - 2 * 1e11**-0.9) / 0.9
    assert one.expected(MassFunction()) == pytest.approx(expected, rel=1e-6)
    assert Exposure.of([one]).expected([MassFunction()]).item() == pytest.approx(expected, rel=1e-6)
    assert one.reach(9.5) == pytest.approx(1 / 3)

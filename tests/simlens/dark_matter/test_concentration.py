import numpy as np

from simlens.dark_matter import concentration
from simlens.profiles.haloes import R_MAX_PER_SCALE


def test_concentration_relations():
    np.testing.assert_allclose(concentration.r_max([1e8, 1e9, 1e10]), [1.06, 2.96, 8.25], rtol=5e-3)
    np.testing.assert_allclose(concentration.r_max([1e8, 1e9, 1e10], "moline2023"), [1.61, 4.02, 10.3], rtol=5e-3)
    x = R_MAX_PER_SCALE * np.array([0.999, 1, 1.001])
    assert ((np.log1p(x) - x / (1 + x)) / x).argmax() == 1

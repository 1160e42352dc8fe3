import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from simlens import MassFunction
from simlens.dark_matter.mass_function import thermal_relic_mass


def test_the_counts_of_oriordans_table_2():
    counts = [746 * MassFunction(log_m_hm=m).above() / MassFunction().above() for m in np.arange(6, 11.1, 0.5)]
    np.testing.assert_allclose(counts, [615.5, 489.3, 346.9, 225.5, 138.6, 82.3, 47.8, 27.5, 15.6, 8.9, 5.0], atol=0.06)
    assert 0.01 / MassFunction(0.01).above() == pytest.approx(1.946e7, rel=1e-3)


def test_the_relic_mass_inverts_the_half_mode_mass():
    kev = np.array([1, 3.3, 10])
    np.testing.assert_allclose(thermal_relic_mass(np.log10(3e8 * (kev / 3.3) ** -3.33)), kev)


@given(log_mass=st.floats(6, 11), log_m_hm=st.none() | st.floats(5, 12))
def test_counts_invert_and_warm_models_have_fewer(log_mass, log_m_hm):
    function = MassFunction(0.02, log_m_hm)
    assert function.log_mass_at(function.above(log_mass)) == pytest.approx(log_mass, abs=1e-9)
    assert function.above(log_mass) <= MassFunction(0.02).above(log_mass)
    assert MassFunction(0.02, log_m_hm, log_mass).above() == function.above(log_mass)

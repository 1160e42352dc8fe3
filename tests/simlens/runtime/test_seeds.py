import numpy as np
from hypothesis import example, given
from hypothesis import strategies as st

from simlens.runtime.seeds import generators

NUMBERS = st.sampled_from([0, 1, 2**32 - 1, 2**32, 2**64 - 1]) | st.integers(0, 2**64 - 1)


@given(st.integers(1, 7).flatmap(lambda size: st.lists(st.tuples(*[NUMBERS] * size), min_size=1)))
@example([(1, 2), (3,)])
@example([(2**70, 0)])
@example([5, 6])
@example([(1, 2, 3, 4, 0), (1, 2, 3, 2**40, 0)])
def test_generators_are_numpys_own(keys):
    states = [random.bit_generator.state for random in generators(keys)]
    assert states == [np.random.default_rng(key).bit_generator.state for key in keys]

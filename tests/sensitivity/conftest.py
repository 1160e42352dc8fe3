import pytest

from tests.sensitivity.oracles import oracle_sample


@pytest.fixture(scope="module")
def sample():
    return oracle_sample(2)

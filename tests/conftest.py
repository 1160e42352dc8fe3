import os
from pathlib import Path

import matplotlib
import pytest
import torch
from hypothesis import HealthCheck, settings

matplotlib.use("Agg")
settings.register_profile(
    "quick",
    max_examples=25,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("quick")


@pytest.fixture(scope="session", params=["cpu", *(["cuda"] if torch.cuda.is_available() else [])])
def device(request):
    """Every device present: a test that computes with torch runs once on each."""
    return torch.device(request.param)


@pytest.fixture(scope="session")
def real_data():
    """The folder of real Hubble data that docs/data.md describes."""
    if "SIMLENS_DATA" not in os.environ:
        pytest.skip("SIMLENS_DATA is not set, so there is no real data to test on")
    return Path(os.environ["SIMLENS_DATA"])

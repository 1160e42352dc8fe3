import os
import sys
from pathlib import Path

import matplotlib
import pytest
import torch
from hypothesis import HealthCheck, settings

import simlens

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


def pytest_configure(config):
    """xdist would leave files with few tests to the end, where the slowest would keep one core busy alone."""
    config.option.loadscopereorder = False


@pytest.fixture(scope="session", autouse=True)
def compiled_once(tmp_path_factory):
    """Where bytecode may not be written beside its source, every process that a test starts would compile torch."""
    with pytest.MonkeyPatch.context() as patch:
        if sys.dont_write_bytecode and not Path(torch.__spec__.cached).exists():
            patch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
            patch.setenv("PYTHONPYCACHEPREFIX", str(tmp_path_factory.mktemp("bytecode")))
        yield


@pytest.fixture(scope="session", params=["cpu", *(["cuda"] if torch.cuda.is_available() else [])])
def device(request):
    """Every device present: a test that computes with torch runs once on each."""
    return torch.device(request.param)


@pytest.fixture(scope="session")
def real_data():
    """The folder of real Hubble data that CONTRIBUTING.md describes."""
    if "SIMLENS_DATA" not in os.environ:
        pytest.skip("SIMLENS_DATA is not set, so there is no real data to test on")
    return Path(os.environ["SIMLENS_DATA"])


@pytest.fixture(scope="session")
def library():
    return simlens.load_library(None)


@pytest.fixture(scope="session")
def hst():
    return simlens.load_instrument("hst_acs")


@pytest.fixture(scope="session")
def scene(library):
    """One bright, flattened, off-centre lens without subhaloes."""
    lens = simlens.Lens.of(
        1.1, slope=2.08, axis_ratio=0.7, position_angle=0.5, x=0.02, y=-0.03, shear_1=0.03, shear_2=-0.02
    )
    source = simlens.Source.of(library, library.indices("test")[3], half_light_radius=0.12, flux=4, x=0.06, y=-0.02)
    return simlens.Scene(lens, source, simlens.distances().geometry(0.3, 1.2))

"""Programs that follow the documents of release 0d65715 still run.

`programs/` holds the Python of its README, docs and notebooks, unedited, with `# %%` before each block or cell.
"""

import pkgutil
import re
from pathlib import Path

import numpy as np
import pytest
from astropy.io import fits
from matplotlib import pyplot

PROGRAMS = sorted((Path(__file__).parent / "programs").glob("*.txt"))
IMPORTS = {
    "simlens": "Catalogue InputError Lens LensLight MassFunction MockGenerator Observation Renderer Scene Source "
    "Subhaloes distances gallery load_instrument load_library",
    "simlens.commands": "sources mock",
    "simlens.lens_table": "read_lens_table write_lens_table",
    "simlens.sources.build": "build_library regenerate_split_list",
    "detector.detect": "detect",
    "detector.detections": "Detector",
    "detector.detection_table": "read_verdicts",
    "detector.neural.detector": "NeuralDetector",
    "detector.neural.train": "train",
    "sensitivity.commands": "sensitivity excess",
    "sensitivity.imaging": "imaging",
    "sensitivity.maps": "Exposure read_maps plot_maps reach",
    "sensitivity.excess": "Excess",
    "sensitivity.pseudo_mass": "PseudoMassFunction",
    "inference.chain": "run",
    "inference.commands": "posterior",
    "inference.forecast": "forecast Results",
    "inference.inputs": "join read_rate_factor",
    "inference.posterior": "Posterior plot_posteriors",
}


@pytest.mark.parametrize("module", IMPORTS)
def test_documented_imports_give_a_function_or_a_class(module):
    for name in IMPORTS[module].split():
        assert callable(pkgutil.resolve_name(f"{module}:{name}")), name


@pytest.mark.parametrize("program", PROGRAMS, ids=lambda path: path.stem)
def test_a_released_program_runs(program, tmp_path, monkeypatch, request, library):
    monkeypatch.chdir(tmp_path)
    request.addfinalizer(lambda: pyplot.close("all"))
    fits.writeto("stamps.fits", library.stamps[0].numpy() + np.random.default_rng(0).normal(0, 1e-6, (96, 96)))
    without_magics = re.sub(r"(?m)^%.*", "", program.read_text(encoding="utf-8"))
    exec(compile(without_magics, program, "exec"), {})

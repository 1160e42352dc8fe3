import ast
import json
import re
import shlex
import subprocess
import sys
from functools import partial
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
import submitit
import yaml
from astropy.io import fits
from simlens.scripts.cli import COMMANDS
from submitit.core.utils import UncompletedJobError

from inference.forecast import forecast
from simlens import Catalogue, load_library
from simlens.commands import mock
from simlens.runtime.settings import parse
from simlens.runtime.tables import read_table

ROOT = Path(__file__).parents[2]


def documented_commands():
    """Those that name a user's part need the page's own code, so `tests/test_documents.py` runs them."""
    texts = [file.read_text() for pattern in ("README.md", "docs/*.md", "conf/*.yaml") for file in ROOT.glob(pattern)]
    pattern = rf"^(?:#   )?simlens ((?:{'|'.join(COMMANDS)})\b.*?)(?:  .*)?$"
    return sorted(
        {line for text in texts for line in re.findall(pattern, text, re.MULTILINE) if "_target_" not in line}
    )


def documented_parts(line):
    """The imports and definitions in the Python of the page that shows `line`."""
    page = next(text for text in map(Path.read_text, ROOT.glob("docs/*.md")) if line in text)
    nodes = ast.parse("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL))).body
    kinds = ast.Import, ast.ImportFrom, ast.ClassDef, ast.FunctionDef
    return "\n".join(ast.unparse(node) for node in nodes if isinstance(node, kinds))


@pytest.mark.parametrize("line", documented_commands())
def test_every_documented_command_composes_into_valid_settings(simlens, monkeypatch, request, line):
    for own in set(re.findall(r"_target_=(my_\w+)", line)):
        Path(f"{own}.py").write_text(documented_parts(line))
        request.addfinalizer(partial(sys.modules.pop, own, None))
    command, *arguments = (word for word in shlex.split(line) if not word.startswith("hydra"))
    module, name = import_module(COMMANDS[command][0]), COMMANDS[command][1]
    monkeypatch.setattr(module, command, lambda **keys: type(parse(getattr(module, name), keys)).__name__)
    assert simlens(command, *arguments)[-1] == name


def test_python_and_the_command_line_share_their_default_folder(simlens):
    assert simlens("forecast", "lenses=10") == [str(forecast(lenses=10))]


def test_help_loads_no_heavy_library():
    script = "from simlens.scripts.cli import *; main(); assert not {'torch', 'hydra', 'numpy'} & set(sys.modules)"
    for arguments in (["--help"], ["mock", "--help"]):
        result = subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True, check=True)
        assert "mock" in result.stdout


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["mokc"], "no command 'mokc'"),
        (["mock", "subhalos=none"], "Did you mean subhaloes"),
        (["mock", "+extra=1"], "extra: no such key"),
        (["mock", "n=0"], "n: Input should be greater"),
        (["mock", "size=2049"], "^simlens mock: size: Input should be less than or equal to 2048$"),
        (["mock", "n=1,2"], "--multirun"),
        (["mock", "out=a=b"], "Quote"),
        (["mock", "sources=missing.h5"], "missing.h5"),
        (["run", "preset=slow"], "quick"),
        (["run", "model=m9"], "shipped model"),
        (["run", "instrument=euclid_vis", "model=m1", "lenses=1"], "pixel_scale_not_validated"),
        (["sensitivity", "multipoles=0.03", "model=m2", "lenses=1"], "allows multipoles up to 0.01"),
        (["run", "model=imaging"], "needs a lens table"),
        (["excess", "model=imaging"], "too slow"),
        (["excess", "lenses=100000"], "less than or equal to 10000"),
        (["forecast", "instrument=euclid_vis", "model=m1"], "No results are shipped"),
        (["imaging", "input=missing.csv", "evidence=exact"], "laplace"),
        (["train", "detector=papr"], "paper"),
        (["train", "trainer.devices=200"], "two images a batch"),
        (["detect"], "give input="),
        (["detect", "input=missing.csv"], "missing.csv"),
    ],
)
def test_bad_input_is_one_message_before_any_work(simlens, tmp_path, capsys, arguments, cause):
    with pytest.raises(SystemExit, match=cause):
        simlens(*arguments)
    assert not list(tmp_path.iterdir()) and not capsys.readouterr().err


def test_a_repeated_command_prints_its_message_and_its_result_and_nothing_else(simlens):
    keys = "detect", f"input={simlens('mock', 'n=2', 'size=64')[0]}"
    (path,) = simlens(*keys)
    again = subprocess.run([Path(sys.executable).with_name("simlens"), *keys], capture_output=True, text=True)
    assert again.stdout == f"{path}\n"
    assert again.stderr == json.loads(Path(path).with_name("summary.json").read_text())["message"] + "\n"


def test_slurm_jobs_without_slurm_get_one_sentence(simlens, monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(SystemExit, match="has no SLURM"):
        simlens("mock", "--multirun", "hydra/launcher=submitit_slurm")


def test_a_job_that_dies_gets_one_sentence(simlens, monkeypatch):
    def died(*arguments):
        raise UncompletedJobError("Job 1 has not produced any output")

    monkeypatch.setattr(submitit.AutoExecutor, "map_array", died)
    with pytest.raises(SystemExit, match=r"refused or died \(Job 1 has not"):
        simlens("mock", "--multirun", "hydra/launcher=submitit_local")


def test_awkward_paths_and_sweeps(simlens):
    (path,) = simlens("mock", "n=2", "size=64", "out='a b=c+d,e'")
    assert path == "a b=c+d,e/catalogue.h5"
    assert len(read_table(simlens("detect", f"input='{path}'")[0], ["score"])) == 2
    first, second = simlens("mock", "n=1", "--multirun", "seed=0,1")
    assert [Catalogue(path).config.seed for path in (first, second)] == [0, 1]
    assert simlens("mock", "n=1") == [first]


def test_a_training_sweep_makes_a_run_for_each_value_and_resumes_it(simlens):
    sizes = [f"images.{stage}=16" for stage in ("training", "validation", "calibration", "real_calibration")]
    keys = "train", "start_from=euclid_m2", "instrument=euclid_vis", "trainer.max_epochs=1", *sizes
    first, second = (
        line for line in simlens(*keys, "--multirun", "trainer.learning_rate=1e-4,1e-3") if line.endswith("model.pt")
    )
    assert first != second
    assert simlens(*keys, "trainer.learning_rate=1e-3") == [second]


def test_a_library_from_the_command_line_feeds_mocks(simlens, tmp_path, library):
    noise = np.random.default_rng(0).normal(0, 1e-6, (96, 96))
    stamps = [fits.ImageHDU(library.stamps[i].numpy() + noise, name=f"G{i}") for i in range(3)]
    fits.HDUList([fits.PrimaryHDU(), *stamps]).writeto(tmp_path / "mine.fits")
    (path,) = simlens("sources", "input=mine.fits")
    assert len(load_library(path)) == len(library) + 3
    assert len(Catalogue(simlens("mock", "n=2", f"sources={path}")[0])) == 2


def test_the_stages_alone_agree_with_the_whole_chain(simlens, tmp_path, monkeypatch):
    small = "lenses=2", "calls=30"
    monkeypatch.setattr("sensitivity.trials.PopulationTrials.is_measured", True)  # Or the report omits the excess.
    (report,) = simlens("run", *small, "trials=60", "half_mode_masses=[9]", "cutoffs=[9]", "out=chain")
    page, summary = Path(report).read_text(), json.loads((tmp_path / "chain" / "summary.json").read_text())
    assert page.count('src="data:image/png;base64,') == page.count("src=") == 5
    assert "no limit is quoted" in page
    assert [survey["lenses"] for survey in summary["larger_surveys"]] == [100, 1000]
    assert yaml.safe_load((tmp_path / "chain" / "config.yaml").read_text())["config"]["trials"] == 60

    (catalogue,) = simlens("mock", "n=2", "subhaloes=none")
    (excess,) = simlens("excess", f"input={catalogue}", *small, "trials=20", "half_mode_masses=[]", "cutoffs=[]")
    (maps,) = simlens("sensitivity", *small)
    for other in (maps, Path(excess).with_name("sensitivity.fits")):
        np.testing.assert_allclose(fits.getdata(other, 2), fits.getdata("chain/sensitivity.fits", 2), atol=0.02)
    assert [row.text("experiment") for row in read_table(excess, ["excess"])] == [
        "mass_function",
        "single_halo_control",
        "smooth_control",
    ]

    (again,) = simlens("posterior", f"sensitivity={maps}", "detections=chain/detections.csv", "excess=chain/excess.csv")
    np.testing.assert_allclose(
        *(np.loadtxt(path, delimiter=",", skiprows=1) for path in (again, "chain/posterior.csv")), atol=1e-3
    )
    (found,), (looser,) = (
        simlens("detect", f"input={catalogue}", f"false_positive_rate={rate}") for rate in (1e-4, 0.01)
    )
    assert simlens("posterior", f"sensitivity={maps}", f"detections={found}")
    with pytest.raises(SystemExit, match="different detectors or thresholds"):
        simlens("posterior", f"sensitivity={maps}", f"detections={looser}")


def test_real_conditions_mean_the_same_in_python(simlens):
    (path,) = simlens("mock", "n=1", "size=32", "conditions=real", "troubles.knots=0", "lens_light=subtracted")
    keys = {"conditions": "real", "troubles": {"knots": 0}, "lens_light": "subtracted"}
    assert Catalogue(path).config == Catalogue(mock(n=1, size=32, **keys)).config

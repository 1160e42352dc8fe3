"""Users' own parts on the command line."""

import importlib
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import yaml

from simlens import Catalogue, MockGenerator

MY_PARTS = """
import os
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Cored:
    core: float = 0.1
    mass_definition = "total"
    radius_per_scale = 2.0

    def projected_mass(self, x):
        return x**2 / (x**2 + self.core**2)


def radii(mass, slope=0.4):
    return (mass / 1e8) ** slope


def cored(core):
    return Cored(core)


def reporting_gpus(job):
    with open(f"gpus-{job}", "w") as file:
        file.write(os.environ["CUDA_VISIBLE_DEVICES"])
    return Cored(job)
"""
SMALL = "mock", "n=1", "size=16", "f_sub=0.001"


@pytest.fixture(autouse=True)
def my_parts(tmp_path):
    """The user's file in the current folder, which is not on Python's path. Gives what it defines."""
    (tmp_path / "my_parts.py").write_text(MY_PARTS)
    exec(MY_PARTS, defined := {"__name__": __name__})
    yield defined
    sys.modules.pop("my_parts", None)


def assert_made_with(path, **haloes):
    catalogue, generator = Catalogue(path), MockGenerator(size=16, f_sub=0.001, haloes=haloes)
    assert catalogue.dark_matter == generator.dark_matter
    np.testing.assert_allclose(catalogue.observation(range(1)).image, generator(1).observation.image.cpu(), atol=1e-5)


@pytest.mark.parametrize(
    "arguments",
    [
        ["haloes.profile._target_=my_parts.Cored", "haloes.profile.core=0.3"],
        ["+haloes.profile.core=0.3", "+haloes.profile._target_=my_parts.Cored"],
        ["haloes.profile={_target_: my_parts.Cored, core: 0.3}"],
        ["+haloes.profile={_target_: my_parts.Cored}", "haloes.profile.core=0.3"],
        ["haloes={profile: {_target_: my_parts.Cored, core: 0.3}}"],
        ["haloes.profile={_target_: my_parts.cored, _partial_: false, core: 0.3}"],
        ["--config-dir", "mine", "+parts=cored", "haloes.profile.core=0.3"],
    ],
    ids=" ".join,
)
def test_every_spelling_gives_what_python_gives(simlens, tmp_path, my_parts, arguments):
    (tmp_path / "mine" / "parts").mkdir(parents=True)
    config = "# @package _global_\nhaloes: {profile: {_target_: my_parts.Cored, core: 1}}"
    (tmp_path / "mine" / "parts" / "cored.yaml").write_text(config)
    assert_made_with(simlens(*SMALL, *arguments)[0], profile=my_parts["Cored"](0.3))


def test_a_function_stands_for_itself_and_its_keywords_can_be_swept(simlens, my_parts):
    target = "haloes.relation._target_=my_parts.radii"
    (plain,) = simlens(*SMALL, target)
    assert_made_with(plain, relation=my_parts["radii"])
    same, other = simlens(*SMALL, target, "haloes.relation.slope=0.4,0.5", "--multirun")
    assert same == plain
    assert_made_with(other, relation=lambda mass: my_parts["radii"](mass, 0.5))
    record = yaml.safe_load(Path(other).with_name("config.yaml").read_text())
    assert record["config"]["haloes"]["relation"]["name"] == "radii"


def test_a_key_whose_default_is_empty_takes_a_part_too(simlens, monkeypatch):
    monkeypatch.setattr(importlib.import_module("detector.detect"), "detect", lambda **keys: keys["model"])
    assert simlens("detect", "input=a.h5", "model._target_=my_parts.Cored", "model.core=2") == ["Cored(core=2)"]


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ("{_target_: their_parts.Cored}", "No module named 'their_parts'"),
        ("{_target_: my_parts.Cuspy}", "Cuspy"),
        ("{_target_: Cored}", "module.name"),
        ("{_target_: 3}", "module.name"),
        ("{_target_: my_parts.Cored, cor: 1}", "unexpected keyword argument 'cor'"),
        ("{_target_: my_parts.radii}", "an object with projected_mass"),
        ("{_target_: math.pi}", "callable"),
        ("{_target_: broken.Cored}", "SyntaxError"),
    ],
)
def test_a_bad_target_gets_one_sentence(simlens, tmp_path, capsys, value, cause):
    (tmp_path / "broken.py").write_text("class Cored(")
    with pytest.raises(SystemExit, match=rf"^simlens mock: haloes\.profile.*{cause}.*$"):
        simlens(*SMALL, f"haloes.profile={value}")
    assert not (tmp_path / "runs").exists() and not capsys.readouterr().err


def test_a_target_in_a_data_file_is_never_imported(simlens, tmp_path):
    (tmp_path / "camera.yaml").write_text("psf: {_target_: my_parts.Cored}")
    with pytest.raises(SystemExit, match=r"camera\.yaml"):
        simlens(*SMALL, "instrument=camera.yaml")
    assert "my_parts" not in sys.modules


def test_local_jobs_find_the_users_parts_and_start_on_different_gpus(tmp_path, monkeypatch, my_parts):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-aaaa,GPU-bbbb")  # Names that no real card has.
    part = "haloes.profile={_target_: my_parts.reporting_gpus, _partial_: false}", "haloes.profile.job=1,2"
    command = Path(sys.executable).with_name("simlens"), *SMALL, *part, "-m", "hydra/launcher=submitit_local"
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert [(tmp_path / f"gpus-{job}").read_text() for job in (1, 2)] == ["GPU-aaaa,GPU-bbbb", "GPU-bbbb,GPU-aaaa"]
    logs = "".join(file.read_text() for file in tmp_path.glob("runs/sweeps/.submitit/*/*.err"))
    assert "Warning" not in logs and len(list(tmp_path.glob("runs/mock-*/catalogue.h5"))) == 2

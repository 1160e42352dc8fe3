"""Long commands, when they are shared among workers or broken off."""

import errno
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch

from detector.detect import detect
from detector.neural.detector import NeuralDetector
from sensitivity.commands import excess, sensitivity
from simlens import MockGenerator
from simlens.commands import mock

SMALL = {"instrument": "euclid_vis", "multipoles": 0.01, "lenses": 2, "calls": 15}


@pytest.fixture(scope="module", params=["detect", "sensitivity", "excess"])
def job(request, tmp_path_factory):
    """A command with its keys, and the bytes of its result in an unbroken run."""
    folder = tmp_path_factory.mktemp(request.param)
    command, keys = {
        "detect": lambda: (detect, {"input": mock(n=6, instrument="euclid_vis", out=folder / "mocks")}),
        "sensitivity": lambda: (sensitivity, SMALL),
        "excess": lambda: (excess, SMALL | {"trials": 20, "half_mode_masses": [], "cutoffs": []}),
    }[request.param]()
    return command, keys, command(**keys, out=folder / "whole").read_bytes()


def test_a_run_whose_disk_fills_again_and_again_ends_like_an_unbroken_one(job, tmp_path, monkeypatch):
    command, keys, unbroken = job
    room, breaks = 0, 0

    def sync(descriptor):
        nonlocal room
        if (room := room - 1) < 0:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", sync)
    while True:
        room = 2 + 4 * breaks
        try:
            result = command(**keys, out=tmp_path)
            break
        except OSError:
            breaks += 1
            assert not (tmp_path / "summary.json").exists() and not list(tmp_path.rglob(".partial*"))
    assert breaks and result.read_bytes() == unbroken


def test_workers_share_the_shards_and_merge_them(job, tmp_path):
    command, keys, unbroken = job
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(lambda worker: command(**keys, out=tmp_path, worker=worker), range(2))
    assert first == second and first.read_bytes() == unbroken


def test_a_score_is_the_same_on_one_core_and_on_two():
    observation, detector, scores = MockGenerator(subhaloes="none")(40).observation, NeuralDetector("m1"), []
    before = torch.get_num_threads()
    for cores in (1, 2):
        torch.set_num_threads(cores)
        scores.append(detector(observation).score)
    torch.set_num_threads(before)
    assert np.nanmedian(np.abs(scores[0] - scores[1])) < 0.01


def test_a_lost_shard_is_made_again(tmp_path):
    before = (path := sensitivity(**SMALL, out=tmp_path)).read_bytes()
    path.unlink()
    (tmp_path / "shards" / "maps-1-2.npz").unlink()
    assert sensitivity(**SMALL, out=tmp_path, worker=0).read_bytes() == before


def test_jobs_of_the_submitit_launcher_give_the_single_process_result(tmp_path):
    keys = {"n": 700, "size": 16, "subhaloes": "training"}
    arguments = [f"{key}={value}" for key, value in keys.items()]
    launcher = "--multirun", "hydra/launcher=submitit_local", "worker=range(2)", "out=shared"
    subprocess.run([Path(sys.executable).with_name("simlens"), "mock", *arguments, *launcher], cwd=tmp_path, check=True)
    with (
        h5py.File(tmp_path / "shared" / "catalogue.h5") as shared,
        h5py.File(mock(**keys, out=tmp_path / "one")) as one,
    ):
        np.testing.assert_allclose(shared["images"], one["images"], atol=1e-6)
        np.testing.assert_array_equal(shared["subhaloes/mass"], one["subhaloes/mass"])

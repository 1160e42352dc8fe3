"""What a GPU needs of the detector, checked on a CPU."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode

import simlens as sl
from detector.fit.smooth import Estimate, fit_smooth
from detector.neural.features import Features
from detector.prepare.pixels import Pixels

_READS = {"item", "tolist", "cpu", "nonzero", "unique", "__bool__", "__int__", "__float__", "__index__"}


class HostReads(TorchFunctionMode):
    """Lists the calls for which the host would have to wait for a GPU."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name = getattr(function, "__name__", "")
        indices = args[1] if name in ("__getitem__", "__setitem__", "index_put") else ()
        indices = indices if isinstance(indices, tuple) else (indices,)
        masked = any(isinstance(one, list) or getattr(one, "dtype", None) == torch.bool for one in indices)
        if name in _READS | {"new_tensor", "tensor"} or masked:
            self.calls.append(name)
        return function(*args, **(kwargs or {}))


@pytest.fixture(scope="module")
def heavy():
    """Mocks that need every stage of the fit."""
    haloes = {"share": 1, "v_max": (100, 158), "r_max": (2, 6), "distance": (0.8, 1.2)}
    return sl.MockGenerator(device="cpu", subhaloes="training", training=haloes, lens_light="present")(4).observation


def test_a_detector_call_waits_for_its_device_under_20_times(heavy, monkeypatch):
    monkeypatch.setattr("detector.fit.solution.node_images", torch.matmul)  # As on a GPU.
    detector = sl.NeuralDetector("m2", device="cpu")
    assert detector(heavy).detected.any()
    with HostReads() as reads:
        detector(heavy)
    assert 5 < len(reads.calls) < 20, reads.calls


def test_no_tensor_of_a_fit_is_left_on_the_host(heavy):
    """Like a GPU, the meta device refuses to mix its tensors with the host's."""
    fitter = sl.NeuralDetector("m2", device="cpu").model.fitter
    pixels, guesses = fitter.finder.to("meta").locate(
        Pixels.of(replace(heavy.to("meta"), has_lens_light=heavy.has_lens_light))
    )
    fit = fit_smooth(pixels, Estimate.starting(guesses[:, 0], 0.01), fitter.config.quick, 0.01)
    assert Features.of(pixels, fit, 2).statistics.is_meta


def test_every_device_gives_the_scores_of_the_cpu(device):
    observation = sl.MockGenerator(device="cpu", multipoles=0.01, lens_light="present", f_sub=0.05)(32).observation
    ours = sl.NeuralDetector("m2", device=device)(observation).score
    turned_round = sl.NeuralDetector("m2", device="cpu")(observation[list(range(32))[::-1]]).score[::-1]
    assert np.count_nonzero(~np.isclose(ours, turned_round, atol=0.05, equal_nan=True)) <= 2

"""The choice of device, batch size and precision. Stand-ins play the GPUs."""

import warnings
from functools import cache
from types import SimpleNamespace

import pytest
import torch

from simlens.runtime import devices
from simlens.runtime.devices import batch_size, choose_device, full_precision
from simlens.runtime.errors import InputError


@pytest.fixture
def machine(monkeypatch):
    """Gives the machine these GPUs, and makes a V100 fail as it does where torch has no code for it."""
    real_ones = torch.ones

    def install(*cards):
        def ones(size, device):
            if cards[torch.device(device).index] == "V100":
                warnings.warn("Found GPU0 Tesla V100 which is of compute capability (CC) 7.0.\nThe list", stacklevel=1)
                raise RuntimeError(
                    "CUDA error: no kernel image is available for execution on the device\nFor debugging"
                )
            return real_ones(size)

        monkeypatch.setattr(torch, "ones", ones)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(cards))
        for name in ("_default_device", "_gpu_fault"):
            monkeypatch.setattr(devices, name, cache(getattr(devices, name).__wrapped__))

    return install


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("cards", "chosen"), [((), "cpu"), (("H100",), "cuda"), (("V100", "H100"), "cuda:1")])
def test_the_first_usable_gpu_is_chosen_in_silence(machine, caplog, cards, chosen):
    machine(*cards)
    assert choose_device() == torch.device(chosen) and not caplog.messages


@pytest.mark.filterwarnings("error")
def test_an_unsupported_gpu_gives_way_to_the_cpu_with_one_message(machine, caplog):
    machine("V100")
    assert choose_device() == choose_device() == torch.device("cpu")
    (message,) = caplog.messages
    assert message.startswith("The CPU is used") and "no kernel image" in message and "\n" not in message
    with pytest.raises(InputError, match=r"device=cuda cannot be used.*no kernel image"):
        choose_device("cuda")
    with pytest.raises(InputError, match="has: cpu, cuda:0"):
        choose_device("cuda:1")


@pytest.mark.parametrize(("gibibytes", "size"), [(140, 7800), (79.1, 7800), (39, 3900), (0.5, 100)])
def test_a_batch_follows_the_memory_of_the_gpu(monkeypatch, gibibytes, size):
    card = SimpleNamespace(total_memory=int(gibibytes * 2**30))
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: card)
    sizes = [batch_size(torch.device(name), cpu=100, gpu=7800) for name in ("cpu", "cuda", "meta")]
    assert sizes == [100, size, 7800]


@pytest.mark.parametrize("users_choice", ["none", "tf32"])
def test_full_precision_holds_inside_its_block_alone(request, users_choice):
    backends = torch.backends
    request.addfinalizer(lambda: setattr(backends.cuda.matmul, "fp32_precision", "none"))
    backends.cuda.matmul.fp32_precision = users_choice

    def state():
        return [one.fp32_precision for one in (backends, backends.cudnn.conv, backends.cuda.matmul)]

    before = state()
    with pytest.raises(ZeroDivisionError), full_precision():
        with full_precision():
            assert state() == ["ieee"] * 3
        assert state() == ["ieee"] * 3
        raise ZeroDivisionError
    assert state() == before == ["none", "tf32", users_choice]


def test_a_convolution_keeps_the_digits_of_float32(device):
    random = torch.Generator().manual_seed(0)
    images, kernels = torch.randn(8, 64, 32, 32, generator=random), torch.randn(64, 64, 3, 3, generator=random)
    with full_precision():
        found = torch.conv2d(images.to(device), kernels.to(device)).cpu()
    # TF32 would be out by about 0.03.
    torch.testing.assert_close(found.double(), torch.conv2d(images.double(), kernels.double()), rtol=0, atol=2e-3)

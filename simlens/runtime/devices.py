"""Where work runs: the choice of device, and how a CPU's cores share it."""

import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cache
from os import getpid
from typing import Any

import torch

from simlens.runtime.errors import InputError

_FULL_GPU_MEMORY = 78 * 2**30
"""Bytes. A card that is sold as 80 GiB reports a little less than that."""


def choose_device(name: str | torch.device | None = None) -> torch.device:
    """The device called `name`; by default the first CUDA GPU that this torch can use, else the CPU."""
    if name is None:
        return _default_device()
    if str(name) != "cpu":
        gpus, gpu = _gpus(), "cuda:0" if str(name) == "cuda" else str(name)
        if gpu not in gpus:
            raise InputError(f"device={name} is not present. This machine has: {', '.join(['cpu', *gpus])}.")
        if fault := _gpu_fault(gpu):
            raise InputError(f"device={name} cannot be used, because {fault}.")
    return torch.device(name)


def _gpus() -> list[str]:
    return [f"cuda:{i}" for i in range(torch.cuda.device_count())]


@cache
def _default_device() -> torch.device:
    gpus = _gpus()
    for gpu in gpus:
        if _gpu_fault(gpu) is None:
            return torch.device("cuda" if gpu == "cuda:0" else gpu)
    if gpus:
        logging.getLogger("simlens").warning(f"The CPU is used, because {_gpu_fault(gpus[0])}.")
    return torch.device("cpu")


@cache
def _gpu_fault(gpu: str) -> str | None:
    """Why `gpu` cannot compute, if it cannot. torch calls a card available even when it has no code for it."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"(?s)\s*(Found GPU|.* with CUDA capability sm_)", UserWarning)
        try:
            torch.ones(1, device=gpu).item()
        except RuntimeError as error:
            return f"torch {torch.__version__} cannot run on this GPU ({str(error).strip().splitlines()[0]})"
    return None


def batch_size(device: torch.device, cpu: int, gpu: int) -> int:
    """`cpu` on a CPU and `gpu` on an 80 GiB GPU. A smaller GPU gets its share of `gpu`, and at least `cpu`."""
    if device.type == "cpu":
        return cpu
    memory = torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else _FULL_GPU_MEMORY
    return max(cpu, min(gpu, gpu * memory // _FULL_GPU_MEMORY))


@contextmanager
def full_precision() -> Iterator[None]:
    """Within this block or decorated function, float32 convolutions and matrix products keep all their bits.

    A GPU otherwise rounds their inputs to TF32's 10 bits, and its results differ from a CPU's.
    """
    backends: Any = torch.backends
    operations = backends.cudnn.conv, backends.cuda.matmul, backends.mkldnn.conv, backends.mkldnn.matmul
    with ExitStack() as restore:
        # The general switches come first. Those that merely follow them are then left alone, and go on following.
        for switch in (backends, backends.cudnn, *operations):
            if switch.fp32_precision != "ieee":
                restore.callback(setattr, switch, "fp32_precision", switch.fp32_precision)
                switch.fp32_precision = "ieee"
        yield


def map_chunks[Item, Result](
    function: Callable[[Item], Result], chunks: Sequence[Item], device: torch.device
) -> list[Result]:
    """`function` of each chunk, in order and without gradients.

    On a CPU each core takes whole chunks. They then stay in its cache, and no core waits for another after
    every small tensor operation, as it does when torch splits each operation between them.
    """
    run = torch.no_grad()(function)
    cores = torch.get_num_threads()
    if device.type != "cpu" or cores == 1 or len(chunks) == 1:
        return [run(chunk) for chunk in chunks]
    results = list(_pool(cores, getpid()).map(run, chunks))
    torch.set_num_threads(cores)  # The workers' setting would otherwise pass to threads started later.
    return results


@cache
def _pool(cores: int, process: int) -> ThreadPoolExecutor:
    """One pool per process, because a forked child inherits no threads."""

    # glibc hands freed memory straight back to the system until it has seen a block this large come and go.
    # Faulting it in again for every chunk would cost a fifth of the time.
    torch.empty(2**25 - 2**14, dtype=torch.uint8)

    def use_one_core() -> None:
        torch.get_num_threads()  # Runs torch's lazy set-up of this thread, which would undo the next line.
        torch.set_num_threads(1)

    return ThreadPoolExecutor(cores, initializer=use_one_core)

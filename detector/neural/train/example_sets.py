"""Sets of examples that a network trains on, and how their batches are prepared ahead of it."""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch

from detector.neural.networks import Examples
from simlens.runtime.shards import Arrays

_AHEAD = 2


class ExampleSet(Protocol):
    """Examples by row number."""

    def __len__(self) -> int: ...

    def batch(self, rows: np.ndarray, device: torch.device) -> Examples: ...


@dataclass(frozen=True)
class ArrayExamples:
    """Examples in memory, one in each row of every array."""

    arrays: Arrays

    def __len__(self) -> int:
        return len(next(iter(self.arrays.values())))

    def batch(self, rows: np.ndarray, device: torch.device) -> Examples:
        return {key: torch.from_numpy(values[rows]).to(device, torch.float32) for key, values in self.arrays.items()}


@dataclass(frozen=True)
class FirstExamples:
    """No more than the first `count` of another set."""

    examples: ExampleSet
    count: int

    def __len__(self) -> int:
        return min(self.count, len(self.examples))

    def batch(self, rows: np.ndarray, device: torch.device) -> Examples:
        return self.examples.batch(rows, device)


@dataclass(frozen=True)
class PrefetchedBatches:
    """Batches 0 … `count` − 1, which a thread prepares while the network works on earlier ones.

    A `DataLoader`'s workers are processes. Forked ones cannot render on the GPU, and spawned ones would run the
    user's script again. The thread also lies outside the step's autocast, so mocks keep their full precision.
    """

    count: int
    prepare: Callable[[int], Examples]

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[Examples]:
        pending: deque[Future[Examples]] = deque()
        with ThreadPoolExecutor(1) as thread:
            for number in range(self.count):
                pending.append(thread.submit(self.prepare, number))
                if len(pending) > _AHEAD:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()

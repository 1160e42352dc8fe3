"""Seeds, and the independent streams of random numbers under one seed."""

from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import Annotated, Any

import numpy as np
from numpy.random.bit_generator import ISeedSequence
from pydantic import Field

Seed = Annotated[int, Field(ge=0, lt=2**32)]


class Stream(IntEnum):
    """Independent uses of random numbers under one seed."""

    LENS = 1
    SUBHALOES = 2
    NOISE = 3
    MAP = 4
    TRIAL = 5
    SURVEY = 6
    CHAIN = 7
    NEIGHBOUR = 8
    LADDER = 9
    TROUBLES = 10


def generators(keys: Sequence[Sequence[int]]) -> list[np.random.Generator]:
    """What `numpy.random.default_rng` gives for each key, several times sooner: all keys are hashed at once."""
    try:
        table = np.array(keys, np.uint64).reshape(len(keys), -1)
    except (ValueError, OverflowError):  # Keys of unequal length, or numbers beyond 64 bits.
        return [np.random.default_rng(key) for key in keys]
    return [np.random.Generator(np.random.PCG64(_Hashed(state))) for state in _seed_states(table)]  # type: ignore[arg-type]


class _Hashed(ISeedSequence):
    """A seed sequence whose answer is already known."""

    def __init__(self, state: np.ndarray) -> None:
        self.state = state

    def generate_state(self, n_words: int, dtype: Any = np.uint64) -> np.ndarray:
        return self.state


def _seed_states(keys: np.ndarray) -> np.ndarray:
    """`SeedSequence(key).generate_state(4, uint64)` of each row: O'Neill's hash, which NumPy promises to keep."""
    # Each number gives one 32-bit word, or two if it needs them.
    halves = keys.astype("<u8", order="C").view("<u4")
    used = (halves != 0) | (np.arange(halves.shape[1]) % 2 == 0)
    length = used.sum(1)
    words = np.zeros((len(keys), max(4, length.max())), np.uint32)
    words[np.arange(words.shape[1]) < length[:, None]] = halves[used]

    def mixed(first: np.ndarray, second: np.ndarray) -> np.ndarray:
        mixture = 0xCA01F9DD * first - 0x4973F715 * second
        return mixture ^ mixture >> 16

    hashed = _hasher(0x43B0D7E5, 0x931E8875)
    pool = hashed(words.T[:4], 4)
    for source in range(4):
        others = np.arange(4) != source
        pool[others] = mixed(pool[others], hashed(pool[source], 3))
    for source in range(4, words.shape[1]):
        pool = np.where(source < length, mixed(pool, hashed(words[:, source], 4)), pool)
    return _hasher(0x8B51F9DD, 0x58F38DED)(np.vstack([pool, pool]), 8).T.astype("<u4", order="C").view("<u8")


def _hasher(constant: int, multiplier: int) -> Callable[[np.ndarray, int], np.ndarray]:
    """Gives [count, n] hashes of [n] or [count, n] words. Its constant moves on with every row."""
    constants = [constant]

    def hashed(words: np.ndarray, count: int) -> np.ndarray:
        for _ in range(count):
            constants.append(constants[-1] * multiplier % 2**32)
        steps = np.array(constants[-count - 1 :], np.uint32)[:, None]
        product = (words ^ steps[:-1]) * steps[1:]
        return product ^ product >> 16

    return hashed

"""Small fixed tensors for inner loops."""

from functools import lru_cache

import torch
from torch import Tensor


def constant(values: tuple[float, ...], like: Tensor) -> Tensor:
    """`values` with the type and device of `like`, shared and not to be changed.

    They are uploaded once, because every upload makes the host wait for a GPU to finish its queue.
    """
    return _uploaded(values, like.dtype, like.device)


@lru_cache(maxsize=256)
def _uploaded(values: tuple[float, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.tensor(values, dtype=dtype, device=device)

"""Frozen dataclasses of tensors that share a leading batch axis."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Self

import torch
from torch import Tensor


@dataclass(frozen=True)
class Batch:
    """Indexes, moves and joins all tensor fields together. Other fields are shared by the whole batch."""

    def _parts(self) -> dict[str, Any]:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return {name: value for name, value in values.items() if isinstance(value, Tensor | Batch)}

    def map(self, function: Callable[[Tensor], Tensor]) -> Self:
        """Apply `function` to every tensor, nested ones included."""
        changed = {
            name: part.map(function) if isinstance(part, Batch) else function(part)
            for name, part in self._parts().items()
        }
        return replace(self, **changed)

    def __len__(self) -> int:
        return len(next(iter(self._parts().values())))

    def __getitem__(self, index: Any) -> Self:
        """Select rows. A single integer gives a batch of one."""
        rows = [int(index)] if isinstance(index, int) or getattr(index, "ndim", None) == 0 else index
        return self.map(lambda tensor: tensor[rows])

    def to(self, device: torch.device | str, dtype: torch.dtype | None = None) -> Self:
        """Move to `device`. `dtype` applies to floating-point tensors only."""
        # A copy to an accelerator need not be waited for. One to the host must be.
        queued = torch.device(device).type != "cpu"
        return self.map(lambda tensor: tensor.to(device, dtype if tensor.is_floating_point() else None, queued))

    def split(self, size: int) -> list[Self]:
        """Consecutive batches of at most `size` rows."""
        return [self[start : start + size] for start in range(0, len(self), size)]

    def updated(self, rows: Tensor, new: Self) -> Self:
        """With `rows`, given as indices or as a mask, taken from `new`."""
        changed = {
            name: part.updated(rows, getattr(new, name))
            if isinstance(part, Batch)
            else part.index_put((rows,), getattr(new, name))
            for name, part in self._parts().items()
        }
        return replace(self, **changed)

    def grouped[Result: Batch](self, key: Tensor, function: Callable[[Self], Result]) -> Result:
        """`function` of the rows that share each value of `key` [B], put back in their order."""
        groups = [(key == value).nonzero()[:, 0] for value in key.unique()]
        if len(groups) == 1:
            return function(self)
        results = [function(self[rows]) for rows in groups]
        return results[0].join(results)[torch.cat(groups).argsort()]

    @classmethod
    def join(cls, batches: Sequence[Self]) -> Self:
        """Concatenate along the batch axis."""
        joined = {}
        for name, part in batches[0]._parts().items():
            column = [getattr(batch, name) for batch in batches]
            joined[name] = type(part).join(column) if isinstance(part, Batch) else torch.cat(column)
        return replace(batches[0], **joined)

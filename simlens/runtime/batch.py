"""Frozen dataclasses of tensors that share a leading batch axis."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor


@dataclass(frozen=True)
class Batch:
    """Indexes, moves and joins all tensor fields together. Other fields are shared by the whole batch."""

    def _parts(self) -> dict[str, Any]:
        names = self.__dataclass_fields__
        return {name: value for name in names if isinstance(value := getattr(self, name), (Tensor, Batch))}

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
        parts = {name: [getattr(batch, name) for batch in batches] for name in batches[0]._parts()}
        return replace(batches[0], **{name: cls._joined(name, column) for name, column in parts.items()})

    @classmethod
    def _joined(cls, name: str, column: list[Any]) -> Any:
        return type(column[0]).join(column) if isinstance(column[0], Batch) else torch.cat(column)


@dataclass(frozen=True)
class Padded(Batch):
    """A batch of lists. Their items lie along the last axis of some fields, which is as long as the longest list."""

    PADDING: ClassVar[tuple[tuple[str, float], ...]]
    """Those fields, and the value that fills each. The first is above that value for every real item."""

    @classmethod
    def packed(cls, place: np.ndarray, shape: tuple[int, ...], columns: Sequence[np.ndarray]) -> list[Tensor]:
        """The first fields of `PADDING`, [*shape, N], from items in order of their flat `place` in `shape`."""
        counts = np.bincount(place, minlength=np.prod(shape))
        width, packed = counts.max(initial=0), []
        slot = np.arange(len(place)) + (width * np.arange(len(counts)) - counts.cumsum() + counts)[place]
        for column, (_, padding) in zip(columns, cls.PADDING, strict=False):
            table = np.full(len(counts) * width, padding, column.dtype)
            table[slot] = column
            packed.append(torch.from_numpy(table.reshape(*shape, width)))
        return packed

    def trimmed(self) -> Self:
        """Without the padding that no row needs."""
        filled = (getattr(self, self.PADDING[0][0]) > 0).flatten(0, -2).any(0).nonzero()
        width, parts = int(filled[-1]) + 1 if len(filled) else 0, self._parts()
        return replace(self, **{name: parts[name][..., :width] for name, _ in self.PADDING if name in parts})

    @classmethod
    def _joined(cls, name: str, column: list[Any]) -> Any:
        if (padding := dict(cls.PADDING).get(name)) is None:
            return super()._joined(name, column)
        rows, width = np.cumsum([0, *map(len, column)]), max(values.shape[-1] for values in column)
        joined = column[0].new_full((rows[-1], *column[0].shape[1:-1], width), padding)
        for start, values in zip(rows, column, strict=False):
            joined[start : start + len(values), ..., : values.shape[-1]] = values
        return joined

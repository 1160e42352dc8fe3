"""The linear solver: a regularised source under a given lens, for any sparse source basis.

Data and prior are stacked into one least-squares problem, A s ≈ (d, 0) with A = (M; D). "Stacked" vectors
below have that length: the P whitened data, then the E rows of the prior.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional

_LARGE = 300


def node_images(lensing: Tensor, blur: Tensor) -> Tensor:
    """Mᵀ = `lensing` @ `blur`, [B, nodes, P]: the data that each node gives.

    Few cells lie under any node, so a CPU reads only their rows of `blur`. An accelerator just multiplies.
    """
    if not lensing.is_cpu:
        return lensing @ blur
    batch, nodes, cells = lensing.shape
    entry = lensing.flatten().nonzero()[:, 0]
    starts = torch.searchsorted(entry, torch.arange(batch * nodes) * cells)
    blur = blur[:1] if blur.stride(0) == 0 else blur  # Starts on one image share it.
    rows = entry // (nodes * cells) % len(blur) * cells + entry % cells
    weights = lensing.flatten()[entry]
    summed = functional.embedding_bag(rows, blur.flatten(0, 1), starts, mode="sum", per_sample_weights=weights)
    return summed.view(batch, nodes, -1)


def _gram(images: Tensor) -> Tensor:
    """`images` @ `images`ᵀ. torch has no symmetric product, so a CPU mirrors half the blocks of a large one."""
    count = images.shape[1]
    if count < _LARGE or len(images) > 1 or not images.is_cpu:
        return images @ images.mT
    gram, step = images.new_empty(1, count, count), -(-count // 4)
    for start in range(0, count, step):
        rows = images[:, start : start + step] @ images[:, start:].mT
        gram[:, start : start + step, start:], gram[:, start:, start : start + step] = rows, rows.mT
    return gram


@dataclass(frozen=True)
class Prior:
    """E rows Σ_k coefficient[k] · source[index[k]], each of unit variance. [k, E] and [B, k, E]."""

    index: Tensor
    coefficient: Tensor
    nodes: int

    def scaled(self, factor: float) -> Self:
        """With `factor` times the precision."""
        return type(self)(self.index, self.coefficient * factor**0.5, self.nodes)

    def extended(self, count: int) -> Self:
        """With `count` more unknowns, each of unit variance."""
        index = torch.arange(self.nodes, self.nodes + count, device=self.index.device).expand(len(self.index), -1)
        coefficient = functional.pad(self.coefficient, [0, count])
        coefficient[:, 0, self.index.shape[1] :] = 1
        return type(self)(torch.cat([self.index, index], 1), coefficient, self.nodes + count)

    def apply(self, sources: Tensor) -> Tensor:
        """D s: [B, V, nodes] to [B, V, E]."""
        entries = sources.gather(2, self.index.flatten().expand(*sources.shape[:2], -1))
        return (entries.unflatten(2, self.index.shape) * self.coefficient[:, None]).sum(2)

    def transposed(self, rows: Tensor) -> Tensor:
        """Dᵀ r: [B, V, E] to [B, V, nodes]."""
        shares = (rows[:, :, None] * self.coefficient[:, None]).flatten(2)
        return rows.new_zeros(*rows.shape[:2], self.nodes).scatter_add_(
            2, self.index.flatten().expand_as(shares), shares
        )

    def factorised(self, gram: Tensor) -> tuple[Tensor, Tensor]:
        """The Cholesky factor of `gram` + DᵀD, [B, nodes, nodes], and where that failed."""
        entries = (self.coefficient[:, :, None] * self.coefficient[:, None]).flatten(1)
        places = (self.index[:, None] * self.nodes + self.index).flatten().expand_as(entries)
        curvature = gram.flatten(1).scatter_add(1, places, entries).view_as(gram)
        curvature.diagonal(dim1=1, dim2=2).mul_(1 + 16 * torch.finfo(gram.dtype).eps)
        factor, info = torch.linalg.cholesky_ex(curvature.mT)
        return factor, info != 0


class Inversion:
    """AᵀA, factorised once, for solving and projecting any number of vectors."""

    def __init__(self, images: Tensor, prior: Prior, gram: Tensor | None = None) -> None:
        self.images, self.prior = images, prior
        self.gram = _gram(images) if gram is None else gram
        self.factor, self.failed = prior.factorised(self.gram)

    def under(self, prior: Prior) -> "Inversion":
        """The same data and basis with another prior."""
        return Inversion(self.images, prior, self.gram)

    def solve(self, data: Tensor, prior_rows: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The best sources [B, V, nodes] for `data` [B, V, P], and the stacked residuals that they leave."""
        pull = data @ self.images.mT
        if prior_rows is not None:
            pull = pull + self.prior.transposed(prior_rows)
        half = torch.linalg.solve_triangular(self.factor, pull.mT, upper=False)
        sources = torch.linalg.solve_triangular(self.factor.mT, half, upper=True).mT
        penalty = self.prior.apply(sources)
        return sources, torch.cat(
            [data - sources @ self.images, -penalty if prior_rows is None else prior_rows - penalty], 2
        )

    @property
    def cells(self) -> int:
        return self.images.shape[2]

    def variances(self) -> Tensor:
        """[B, nodes] of the posterior."""
        unit = torch.eye(self.factor.shape[1], device=self.factor.device)
        return torch.linalg.solve_triangular(self.factor, unit, upper=False).square().sum(1)

    def log_occam_factor(self) -> Tensor:
        """[B] the log evidence, less −χ²/2 and the noise's normalisation: ½ ln(det DᵀD / det AᵀA)."""
        alone = self.prior.coefficient[:, 0]
        if len(self.prior.index) > 1:
            alone = self.prior.factorised(torch.zeros_like(self.gram))[0].diagonal(dim1=1, dim2=2)
        return (alone / self.factor.diagonal(dim1=1, dim2=2)).log().sum(1)


@dataclass(frozen=True)
class SideBySide:
    """Inversions that share no unknown, as one. Stacked vectors hold all their data, and then all their prior rows."""

    parts: Sequence[Inversion]

    @property
    def cells(self) -> int:
        return sum(part.cells for part in self.parts)

    @property
    def failed(self) -> Tensor:
        return torch.stack([part.failed for part in self.parts]).any(0)

    def solve(self, data: Tensor) -> tuple[Tensor, Tensor]:
        pieces = data.split([part.cells for part in self.parts], 2)
        sources, residuals = zip(*map(Inversion.solve, self.parts, pieces), strict=True)
        ends = [rows.tensor_split([part.cells], 2) for part, rows in zip(self.parts, residuals, strict=True)]
        return torch.cat(sources, 2), torch.cat([end[side] for side in (0, 1) for end in ends], 2)

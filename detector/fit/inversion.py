"""The linear solver: a regularised source under a given lens, for any sparse source basis.

Data and prior are stacked into one least-squares problem, A s ≈ (d, 0) with A = (M; D). "Stacked" vectors
below have that length: the P whitened data, then the E rows of the prior.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional


@dataclass(frozen=True)
class Basis:
    """Each of P cells has the brightness Σ_k weight[k] · source[index[k]]. Both are [B, k, P]."""

    index: Tensor
    weight: Tensor
    nodes: int

    def at_nodes(self, source: Tensor) -> Tensor:
        """`source` [B, nodes] at each entry of `index`."""
        return source.gather(1, self.index.flatten(1)).view_as(self.index)

    def to_nodes(self, values: Tensor) -> Tensor:
        """The transposed operator: [B, P] to [B, nodes]."""
        shares = (self.weight * values[:, None]).flatten(1)
        return values.new_zeros(len(values), self.nodes).scatter_add_(1, self.index.flatten(1), shares)

    def images(self, blur: Tensor) -> Tensor:
        """Mᵀ, [B, nodes, P]: the data that each node gives. Only the rows of `blur` under a node are read."""
        batch, per_cell, cells = self.index.shape
        image = torch.arange(batch, device=blur.device)[:, None, None]
        node, order = (self.index + image * self.nodes).mT.flatten().int().sort(stable=True)
        starts = torch.searchsorted(node, torch.arange(batch * self.nodes, device=blur.device, dtype=node.dtype))
        weights = self.weight.mT.flatten()[order]
        rows = order.div(per_cell, rounding_mode="trunc")
        summed = functional.embedding_bag(rows, blur.flatten(0, 1), starts, mode="sum", per_sample_weights=weights)
        return summed.view(batch, self.nodes, cells)


@dataclass(frozen=True)
class Prior:
    """E rows Σ_k coefficient[k] · source[index[k]], each of unit variance. [k, E] and [B, k, E]."""

    index: Tensor
    coefficient: Tensor
    nodes: int

    def apply(self, sources: Tensor) -> Tensor:
        """D s: [B, V, nodes] to [B, V, E]."""
        return (sources[:, :, self.index] * self.coefficient[:, None]).sum(2)

    def transposed(self, rows: Tensor) -> Tensor:
        """Dᵀ r: [B, V, E] to [B, V, nodes]."""
        shares = (rows[:, :, None] * self.coefficient[:, None]).flatten(2)
        return rows.new_zeros(*rows.shape[:2], self.nodes).scatter_add_(
            2, self.index.flatten().expand_as(shares), shares
        )

    def add_to(self, matrix: Tensor) -> Tensor:
        """Add DᵀD to `matrix` [B, nodes, nodes], in place."""
        entries = (self.coefficient[:, :, None] * self.coefficient[:, None]).flatten(1)
        places = (self.index[:, None] * self.nodes + self.index).flatten().expand_as(entries)
        return matrix.flatten(1).scatter_add_(1, places, entries).view_as(matrix)


class Inversion:
    """AᵀA, factorised once, for solving and projecting any number of vectors."""

    def __init__(self, images: Tensor, prior: Prior) -> None:
        self.images, self.prior = images, prior
        curvature = prior.add_to(images @ images.mT)
        curvature.diagonal(dim1=1, dim2=2).mul_(1 + 16 * torch.finfo(images.dtype).eps)
        self.factor, info = torch.linalg.cholesky_ex(curvature)
        self.failed = info != 0

    def stacked(self, data: Tensor) -> Tensor:
        """[B, V, P] data with zeros for the prior's rows."""
        return functional.pad(data, [0, self.prior.index.shape[1]])

    def solve(self, vectors: Tensor) -> tuple[Tensor, Tensor]:
        """The best sources [B, V, nodes] for stacked `vectors`, and the stacked residuals that they leave."""
        cells = self.images.shape[2]
        pull = vectors[..., :cells] @ self.images.mT + self.prior.transposed(vectors[..., cells:])
        half = torch.linalg.solve_triangular(self.factor, pull.mT, upper=False)
        sources = torch.linalg.solve_triangular(self.factor.mT, half, upper=True).mT
        return sources, vectors - torch.cat([sources @ self.images, self.prior.apply(sources)], 2)

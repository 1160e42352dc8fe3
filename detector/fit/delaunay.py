"""The other source basis: linear interpolation on Delaunay triangles that crowd where bright rays land."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal, Self

import numpy as np
import torch
from scipy import sparse
from scipy.spatial import Delaunay, KDTree
from torch import Tensor

from detector.fit.inversion import Prior

Form = Literal["gradient", "curvature", "adaptive_gradient", "adaptive_curvature"]
_RIM = 16
"""Vertices on a circle about all the others, where the source is held at zero."""


@dataclass(frozen=True)
class Rays:
    """Where R rays in each of P cells fall on a mesh."""

    corners: np.ndarray
    """[P, R, 3] nodes."""
    weight: np.ndarray
    """[P, R, 3]: 1 / R, or 0 on the rim and beyond."""
    slopes: np.ndarray
    """[P, R, 2, 2] of the first two corners' shares."""
    offset: np.ndarray
    """[P, R, 2] from the third corner."""
    nodes: int

    def lensing(self) -> sparse.csr_array:
        """[P, nodes]: the mean brightness that each node gives each cell."""
        first, second = (
            self.slopes[..., i, 0] * self.offset[..., 0] + self.slopes[..., i, 1] * self.offset[..., 1] for i in (0, 1)
        )
        shares = np.stack([first, second, 1 - first - second], -1) * self.weight
        starts = np.arange(len(shares) + 1) * shares[0].size
        matrix = sparse.csr_array((shares.ravel(), self.corners.ravel().copy(), starts), (len(shares), self.nodes))
        matrix.sum_duplicates()
        return matrix

    def pull(self, slope: np.ndarray) -> np.ndarray:
        """[P, 2]: the gradient in each cell's position, of a function whose `slope` in `lensing` is [nodes, P]."""
        values = slope[self.corners, np.arange(len(self.corners))[:, None, None]] * self.weight
        return np.einsum("pri,prij->pj", values[..., :2] - values[..., 2:], self.slopes)


@dataclass(frozen=True)
class Mesh:
    """`nodes` free vertices, then the rim. Geometry is on the host, and only results go to a device."""

    triangles: Delaunay
    envelope: np.ndarray
    """[nodes] the rough brightness of the source."""

    @classmethod
    def under(cls, landing: np.ndarray, area: np.ndarray, brightness: np.ndarray, nodes: int) -> Self:
        """For rays at `landing` [n, 2] that each stand for an `area` of the image with this `brightness` in σ."""
        weight = area * (0.15 + np.arcsinh(brightness / 1.5))
        cumulative = weight.cumsum()
        picks = cumulative.searchsorted(np.arange(nodes) * (np.sqrt(5) - 1) / 2 % 1 * cumulative[-1])
        vertices = landing[np.unique(picks)]
        # A few steps of Lloyd's algorithm even out the triangles, and keep the density that the picks have.
        for _ in range(6):
            nearest = KDTree(vertices).query(landing)[1]
            total, *moments = (np.bincount(nearest, weight * value) for value in (1, *landing.T, brightness))
            vertices, light = np.split((np.array(moments)[:, total > 0] / total[total > 0]).T, [2], 1)
        middle = (landing.min(0) + landing.max(0)) / 2
        rim = 1.3 * np.linalg.norm(landing - middle, axis=1).max() * np.exp(2j * np.pi * np.arange(_RIM) / _RIM)
        return cls(Delaunay(np.vstack([vertices, middle + np.column_stack([rim.real, rim.imag])])), light[:, 0])

    @property
    def nodes(self) -> int:
        return len(self.envelope)

    def locate(self, rays: np.ndarray) -> Rays:
        """For each cell's `rays` [P, R, 2]."""
        triangle = self.triangles.find_simplex(rays)
        transform, corners = self.triangles.transform[triangle], self.triangles.simplices[triangle]
        free = ((corners < self.nodes) & (triangle[..., None] >= 0)) / rays.shape[1]
        return Rays(
            np.minimum(corners, self.nodes - 1), free, transform[..., :2, :], rays - transform[..., 2, :], self.nodes
        )

    def gradient(self, source: np.ndarray) -> np.ndarray:
        """[nodes, 2]: the mean over the triangles at each node, by area."""
        corners, values = self.triangles.simplices, np.append(source, np.zeros(_RIM))
        slopes = np.einsum(
            "tij,ti->tj", self.triangles.transform[:, :2], values[corners[:, :2]] - values[corners[:, 2:]]
        )
        total, *moments = (np.bincount(corners.ravel(), (self._areas * value).repeat(3)) for value in (1, *slopes.T))
        return (np.array(moments) / total).T[: self.nodes]

    def prior(self, form: Form, like: Tensor) -> Prior:
        """The integral of the squared gradient or Laplacian. Adaptive forms are relative to the local brightness."""
        weights, nodes = self._cotangents, self.nodes
        scale = np.ones(nodes + _RIM)
        if form.startswith("adaptive"):
            light = np.append(self.envelope, np.zeros(_RIM))
            for _ in range(2):
                light = (light + weights @ light / weights.sum(1)) / 2
            scale = 1 / (light + 0.02 * light.max() + 0.2)
        if form.endswith("gradient"):
            edges = sparse.triu(weights).tocoo()
            ends = sparse.eye_array(nodes + _RIM, format="csr")
            strength = np.sqrt(edges.data * scale[edges.row] * scale[edges.col])
            rows = sparse.diags_array(strength) @ (ends[edges.row] - ends[edges.col])
        else:
            area = np.bincount(self.triangles.simplices.ravel(), self._areas.repeat(3)) / 3
            strength = scale * np.sqrt(np.median(area) / area)
            rows = (sparse.diags_array(strength) @ (sparse.diags_array(weights.sum(1)) - weights)).tocsr()[:nodes]
        rows = rows.tocsr()[:, :nodes]
        length = np.diff(rows.indptr)
        filled = np.arange(length.max()) < length[:, None]
        index, coefficient = np.zeros(filled.shape, int), np.zeros(filled.shape)
        index[filled], coefficient[filled] = rows.indices, rows.data
        return Prior(torch.tensor(index.T, device=like.device), like.new_tensor(coefficient.T)[None], nodes)

    @cached_property
    def _areas(self) -> np.ndarray:
        return 0.5 / np.abs(np.linalg.det(self.triangles.transform[:, :2]))

    @cached_property
    def _cotangents(self) -> sparse.csr_array:
        """Each edge's weight in the finite-element Laplacian."""
        corners = self.triangles.simplices
        left, right = np.roll(corners, 1, 1), np.roll(corners, 2, 1)
        first, second = (self.triangles.points[end] - self.triangles.points[corners] for end in (left, right))
        halves = (first * second).sum(2) / (4 * self._areas[:, None])
        weights = sparse.csr_array((halves.ravel(), (left.ravel(), right.ravel())), (self.nodes + _RIM,) * 2)
        weights = weights + weights.T
        weights.data = weights.data.clip(min=1e-3)
        return weights

"""Vegetti et al.'s source basis: linear interpolation on Delaunay triangles that crowd where bright rays land."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import torch
from scipy import sparse
from scipy.optimize import minimize_scalar
from scipy.spatial import Delaunay, KDTree
from torch import Tensor

from detector.fit.anchor import Anchor, Matched
from detector.fit.cells import Cells
from detector.fit.inversion import Prior
from detector.fit.settings import Form
from detector.fit.solution import Lensed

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


@dataclass(frozen=True)
class Triangles:
    """A `Mesh` as an `Adaptive` basis, with one strength for its regularisation."""

    anchor: Anchor
    mesh: Mesh
    most: int
    form: Form
    strength: float

    @classmethod
    def laid(cls, rays: Tensor, cells: Cells, most: int, form: Form, strength: float = 1.0) -> Self:
        area = cells.side**2 * (cells.root_weight > 0) + 1e-6
        areas, brightness = (values[0].repeat(rays.shape[2]).cpu().numpy() for values in (area, cells.brightness))
        mesh = Mesh.under(rays[0].flatten(1).mT.double().cpu().numpy(), areas, brightness, most)
        return cls(Anchor.of(rays.mean(2), cells), mesh, most, form, strength)

    def chosen_for(self, rays: Tensor, cells: Cells, psf_area: float, most: int) -> Self:
        """A new mesh would change the evidence by chance, so the same cells keep theirs."""
        if most == self.most and self.anchor.share.equal(Anchor.of(rays.mean(2), cells).share):
            return self
        return self.laid(rays, cells, most, self.form, self.strength)

    def learned(self, lensed: Lensed, posterior_variances: Tensor, patience: float) -> Self:
        """With the strength at which the evidence peaks."""
        extra = lensed.cells.galaxy_errors.shape[1]

        def loss(log_factor: float) -> float:
            inversion = lensed.inversion.under(lensed.prior.scaled(np.exp(log_factor)).extended(extra))
            misfit = inversion.solve(lensed.cells.data[:, None])[1].square().sum()
            return 1e30 if inversion.failed else float((misfit / 2 - inversion.log_occam_factor()).nan_to_num(1e30))

        best = minimize_scalar(loss, bounds=(-6, 6), options={"xatol": 0.2})
        return replace(self, strength=self.strength * np.exp(best.x))

    def under(self, rays: Tensor, cells: Cells) -> tuple["Triangulated", Prior]:
        matched = Matched.of(self.anchor, rays)
        lensing = self.mesh.locate(matched.points[0].permute(2, 1, 0).double().cpu().numpy()).lensing()
        placed = Triangulated(**vars(matched), lensing=rays.new_tensor(lensing.T.toarray())[None], mesh=self.mesh)
        return placed, self.mesh.prior(self.form, rays).scaled(self.strength)

    def moved(self, placed: Matched, affine: Tensor) -> Self:
        return replace(self, anchor=self.anchor.moved(placed, affine))

    def brightness(self, source: Tensor, points: Tensor) -> Tensor:
        lensing = self.mesh.locate(points.mT[:, None].double().cpu().numpy()).lensing()
        return source.new_tensor(lensing @ source[0].cpu().numpy())


@dataclass(frozen=True)
class Triangulated(Matched):
    """`Triangles` under one lens."""

    lensing: Tensor
    mesh: Mesh

    def gradient(self, source: Tensor) -> Tensor:
        """It is smoothed between the nodes, or its noise would pass for signal."""
        slopes = source.new_tensor(self.mesh.gradient(source[0].cpu().numpy()))
        return self.matching[..., :2].mT @ slopes.mT @ self.lensing

"""The deflection of many haloes on a ray grid: an exact direct sum, and the fast path that it checks.

The fast path writes each halo's α(R)/R as a sum of Gaussians of fixed widths. Gaussians factorise in x and
y, so the heaviest haloes cost one matrix product. The rest are deposited on a mesh and convolved by FFT with
the few kernels that span the whole family of scale radii, at a cost that hardly depends on their number.
Gaussians too narrow for the mesh are added ray by ray about each halo, for the heaviest thousand.
"""

import math
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Self

import numpy as np
import torch
from scipy.fft import next_fast_len
from scipy.interpolate import make_interp_spline
from torch import Tensor

from simlens.lensing.cosmology import Geometry
from simlens.lensing.grid import Grid
from simlens.lensing.scene import Subhaloes
from simlens.profiles.haloes import HaloProfile
from simlens.profiles.power_law import CORE_SQUARED
from simlens.profiles.self_interacting import Collapsed
from simlens.runtime.batch import Batch
from simlens.runtime.errors import InputError

HEAVIEST, _HEAVIEST_DIFFUSE = 8, 40
_STENCIL = 6
"""Pixels that interpolation needs beyond the rays, on both sides together."""
_RESOLVED = 1024
_NARROW = 4
_KERNELS = 4
_WIDTH_RATIO = 1.6
_LOG_SCALE = np.linspace(math.log(1e-4), math.log(1e3), 2048)
_LARGEST_ERROR = 0.02
"""In deflection. Cores, cusps and point masses stay within 0.007, and a sharp edge leaves 0.05 or more."""
_DIRECT_CHUNK = 2**18


@dataclass(frozen=True)
class AngularHaloes(Batch):
    """Haloes in lensing units, [B, N]: α(R) = strength · projected_mass(R / scale) / R, all in arcsec."""

    strength: Tensor
    scale: Tensor
    x: Tensor
    y: Tensor
    profile: HaloProfile

    @classmethod
    def of(cls, subhaloes: Subhaloes, geometry: Geometry) -> Self:
        return cls(
            subhaloes.mass / (math.pi * geometry.critical_density[:, None]),
            subhaloes.radius / (subhaloes.profile.radius_per_scale * geometry.kpc_per_arcsec[:, None]),
            subhaloes.x,
            subhaloes.y,
            subhaloes.profile,
        )

    @classmethod
    def by_profile(cls, subhaloes: Subhaloes, geometry: Geometry) -> list[Self]:
        """One set for each profile that is present, in which the other profile's haloes have no strength."""
        haloes, collapsed = cls.of(subhaloes, geometry), subhaloes.collapsed
        if collapsed is None or subhaloes.concentration is None:
            return [haloes]
        dense = cls.of(replace(subhaloes, profile=Collapsed()), geometry)
        strength = dense.strength * Collapsed.mass_factor(subhaloes.concentration) * collapsed
        return [replace(haloes, strength=haloes.strength * ~collapsed), replace(dense, strength=strength)]


def direct_deflection(haloes: AngularHaloes, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """The exact, differentiable sum at rays (x, y), which broadcast to [B, rows, columns]."""
    shape = torch.broadcast_shapes(x.shape, y.shape, (len(haloes), 1, 1))
    total_x = total_y = x.new_zeros(shape)
    step = max(1, _DIRECT_CHUNK // math.prod(shape))
    for start in range(0, haloes.x.shape[1], step):
        some = haloes[:, start : start + step, None, None]
        offset_x, offset_y = x.unsqueeze(-3) - some.x, y.unsqueeze(-3) - some.y
        squared = offset_x**2 + offset_y**2 + CORE_SQUARED
        pull = some.strength * some.profile.projected_mass(squared.sqrt() / some.scale) / squared
        total_x, total_y = total_x + (pull * offset_x).sum(1), total_y + (pull * offset_y).sum(1)
    return total_x, total_y


def fast_deflection(haloes: AngularHaloes, grid: Grid, reach: float) -> Tensor:
    """[B, 2, rows, columns]: the sum at the rays of `grid`, for haloes with |x|, |y| ≤ `reach`."""
    mixture, nodes = _prepared(haloes, grid, reach)
    if haloes.x.shape[1] <= HEAVIEST:
        return _separable_sum(haloes, mixture, grid)
    order, ranked = _ranked(haloes)
    heavy = _separable_sum(ranked[:, :HEAVIEST], mixture, grid)
    cores = _core_sum(ranked[:, HEAVIEST:], mixture, grid)
    return heavy.add_(cores).add_(_mesh_sum(haloes, order, HEAVIEST, mixture, grid, nodes))


def diffuse_deflection(haloes: AngularHaloes, grid: Grid, reach: float) -> Tensor:
    """The same for a square `grid`, and several times sooner, if no halo is much smaller than its pixels.

    All but the narrow Gaussians are summed once for each pixel, and interpolated to the rays.
    """
    coarse = Grid(grid.height + _STENCIL, grid.width + _STENCIL, grid.pixel_scale, 1)
    (mixture, nodes), (order, ranked) = _prepared(haloes, coarse, reach), _ranked(haloes)
    wide = _separable_sum(ranked[:, :_HEAVIEST_DIFFUSE], mixture, coarse, _NARROW)
    if haloes.x.shape[1] > _HEAVIEST_DIFFUSE:
        wide += _mesh_sum(haloes, order, _HEAVIEST_DIFFUSE, mixture, coarse, nodes)
    spread = _to_rays(grid.width, grid.supersampling, wide.device)
    return _core_sum(ranked, mixture, grid).add_(spread @ wide @ spread.T)


def _prepared(haloes: AngularHaloes, grid: Grid, reach: float) -> tuple["_Mixture", int]:
    """The haloes' Gaussians, and the nodes on a side of their mesh."""
    separation = reach + max(grid.height, grid.width) * grid.pixel_scale / 2
    extent = 12.0 * 2 ** max(0, math.ceil(math.log2(1.5 * separation / 12)))
    nodes = 16 * next_fast_len(math.ceil(separation / grid.pixel_scale / 8) + 1, real=True)
    return _mixture(haloes.profile, grid.pixel_scale, extent, haloes.x.device), nodes


def _ranked(haloes: AngularHaloes) -> tuple[Tensor, AngularHaloes]:
    # Unlike topk, a stable sort ranks equal haloes in the same way on every device.
    order = haloes.strength.argsort(dim=1, descending=True, stable=True)[:, :_RESOLVED]
    return order, haloes.map(lambda column: column.gather(1, order))


@lru_cache(maxsize=64)
def _to_rays(pixels: int, fine: int, device: torch.device) -> Tensor:
    """[rays, pixels + `_STENCIL`]: interpolation by splines of high order."""
    nodes = np.arange(pixels + _STENCIL) - (_STENCIL - 1) / 2
    weights = make_interp_spline(nodes, np.eye(len(nodes)), 7)((np.arange(pixels * fine) + 0.5) / fine)
    return torch.tensor(np.where(abs(weights) < 1e-9, 0, weights), dtype=torch.float32, device=device)


@lru_cache(maxsize=16)
def check_profile(profile: HaloProfile) -> None:
    """Refuse a profile that the fast path cannot follow, such as one with a sharp edge."""
    radius = np.geomspace(1e-6, 1e6, 1200)
    deflection = np.asarray(profile.projected_mass(torch.from_numpy(radius))) / radius
    if not (np.isfinite(deflection).all() and deflection[-1] > 0):
        raise InputError("A halo profile's projected_mass must be finite from 1e-6 to 1e6 scale radii.")
    if not 0.01 <= profile.radius_per_scale <= 100:
        raise InputError("A halo profile's radius_per_scale must be from 0.01 to 100: choose another scale radius.")
    # Errors count against the strongest pull at that radius or beyond. The ends of the fit lie outside the test.
    fitted, tested = abs(np.log10(radius)) < 4, abs(np.log10(radius)) < 2.5
    metric = 1 / np.maximum.accumulate(deflection[::-1])[::-1]
    for shift in np.arange(4) / 4:
        widths = _WIDTH_RATIO ** (np.arange(-20, 21) + shift)
        design = (metric * radius)[:, None] * np.exp(-(radius[:, None] ** 2) / (2 * widths**2))
        design /= np.linalg.norm(design[fitted], axis=0)
        error = design @ np.linalg.lstsq(design[fitted], (metric * deflection)[fitted])[0] - metric * deflection
        if abs(error[tested]).max() > _LARGEST_ERROR:
            raise InputError(
                f"This halo profile changes too sharply near {radius[tested][abs(error[tested]).argmax()]:.2g} scale "
                "radii for the fast renderer: round it off there, or make mocks with exact=true."
            )


@dataclass(frozen=True, eq=False)
class _Mixture:
    """α(R)/R = Σ weight · exp(−R² / 2 width²) for a halo of unit strength, tabulated over `_LOG_SCALE`."""

    widths: Tensor
    weights: Tensor
    kernel_weights: Tensor
    """[kernels, widths]: the mixtures that the mesh convolves with."""
    kernel_shares: Tensor
    """[2 scales, kernels]: a halo as a sum of those kernels, whole and then without its narrow Gaussians."""


@lru_cache(maxsize=16)
def _mixture(profile: HaloProfile, pixel_scale: float, extent: float, device: torch.device) -> _Mixture:
    check_profile(profile)
    smallest = 0.15 * pixel_scale
    widths = smallest * _WIDTH_RATIO ** np.arange(math.ceil(math.log(extent / smallest, _WIDTH_RATIO)) + 1)
    radius, scale = np.geomspace(smallest, extent, 300)[:, None], np.exp(_LOG_SCALE)
    deflection = profile.projected_mass(torch.from_numpy(radius / scale)).numpy() / radius
    # Errors count by the area that they cover, out to the size of a lens.
    metric = radius / (1 + radius / (60 * pixel_scale))
    design = metric * radius * np.exp(-(radius**2) / (2 * widths**2)) / widths**2
    weights = np.linalg.lstsq(design, metric * deflection)[0]

    # Scale radii count by their share of a population's squared deflection, up to the heaviest haloes.
    importance = scale / (1 + (scale / (6 * pixel_scale)) ** 1.5)
    family = np.hstack([design @ weights, design[:, _NARROW:] @ weights[_NARROW:]])
    importance = np.concatenate([importance / 10, importance])
    kernels = np.linalg.svd((family * importance)[:, ::8], full_matrices=False)[0][:, :_KERNELS]
    kernel_weights = np.linalg.lstsq(design, kernels)[0]
    tables = widths, weights.T / widths**2, kernel_weights.T / widths**2, family.T @ kernels
    return _Mixture(*(torch.tensor(table, dtype=torch.float32).contiguous().to(device) for table in tables))


def _at_scale(table: Tensor, scale: Tensor, first_row: Tensor | int = 0) -> Tensor:
    position = ((scale.log() - _LOG_SCALE[0]) / (_LOG_SCALE[1] - _LOG_SCALE[0])).clamp(0, len(_LOG_SCALE) - 1.001)
    row = position.long()
    below, above = (torch.embedding(table, index) for index in (first_row + row, first_row + row + 1))
    return below.lerp_(above, (position - row)[..., None])


def _separable_sum(haloes: AngularHaloes, mixture: _Mixture, grid: Grid, narrowest: int = 0) -> Tensor:
    widths = mixture.widths[narrowest:, None]
    weights = (_at_scale(mixture.weights, haloes.scale)[..., narrowest:] * haloes.strength[..., None])[..., None]
    x, y = grid.axes(haloes.x)
    offset_x, offset_y = x - haloes.x[..., None, None], y - haloes.y[..., None, None]
    # The floor keeps the products clear of subnormal numbers, which CPUs handle slowly.
    bell_x, bell_y = ((offset**2 * (-0.5 / widths**2)).clamp_(min=-25).exp_() for offset in (offset_x, offset_y))
    bell_y *= weights
    up, across = torch.stack([bell_y, bell_y * offset_y], 1), torch.stack([bell_x * offset_x, bell_x], 1)
    return up.flatten(2, 3).mT @ across.flatten(2, 3)


def _core_sum(haloes: AngularHaloes, mixture: _Mixture, grid: Grid) -> Tensor:
    """[B, 2, rows, columns] from the narrow Gaussians alone, on a small patch of rays about each halo."""
    x, y = grid.axes(haloes.x)
    side = 4 * grid.supersampling
    indices, offsets, bells = [], [], []
    for position, axis in ((haloes.x, x), (haloes.y, y)):
        place = ((position - axis[0]) / grid.spacing)[:, None]
        ray = (place + 1 - side / 2).floor() + torch.arange(side, device=x.device)[:, None]
        inside = ray.clamp(0, len(axis) - 1)
        offsets.append((ray - place) * grid.spacing)
        exponent = offsets[-1] ** 2 * (-0.5 / mixture.widths[:_NARROW, None, None, None] ** 2)
        bells.append(exponent.clamp_(min=-25).exp_() * (ray == inside))
        indices.append(inside.long())
    weights = _at_scale(mixture.weights, haloes.scale)[..., :_NARROW] * haloes.strength[..., None]
    across, up = bells[0][:, :, None], (bells[1] * weights.permute(2, 0, 1)[:, :, None])[:, :, :, None]
    pull = across[0] * up[0]
    for width in range(1, _NARROW):
        pull.addcmul_(across[width], up[width])
    values = torch.stack([pull * offsets[0][:, None], pull * offsets[1][:, :, None]], 1).flatten(2)
    index = (indices[1][:, :, None] * len(x) + indices[0][:, None]).flatten(1)[:, None].expand_as(values)
    return values.new_zeros(len(values), 2, len(y) * len(x)).scatter_add_(2, index, values).unflatten(2, (len(y), -1))


def _mesh_sum(haloes: AngularHaloes, order: Tensor, summed: int, mixture: _Mixture, grid: Grid, nodes: int) -> Tensor:
    """[B, 2, rows, columns], from a periodic mesh of `nodes`² pixels whose first node is the first ray.

    It leaves out the first `summed` haloes of `order`, and the narrow Gaussians of the others there.
    """
    coreless = torch.zeros_like(haloes.x, dtype=torch.long).scatter_(1, order, len(_LOG_SCALE))
    strength = haloes.strength.scatter(1, order[:, :summed], 0)
    shares = (_at_scale(mixture.kernel_shares, haloes.scale, coreless) * strength[..., None]).mT.contiguous()
    x, y = grid.axes(haloes.x)
    (column, weight_x), (row, weight_y) = (
        _spread((position - axis[0]) / grid.pixel_scale, nodes) for position, axis in ((haloes.x, x), (haloes.y, y))
    )
    node = (row[:, :, None] * nodes + column[:, None]).flatten(1)
    deposit = (shares[:, :, None] * (weight_y[:, :, None] * weight_x[:, None]).flatten(1, 2)[:, None]).flatten(2)
    mesh = shares.new_zeros(len(shares), _KERNELS, nodes**2).scatter_add_(2, node[:, None].expand_as(deposit), deposit)

    spectra = torch.fft.rfft2(mesh.unflatten(2, (nodes, nodes)))
    kernels = _kernel_spectra(mixture, grid.pixel_scale, nodes)
    field = spectra[:, 0, None] * kernels[0]
    for k in range(1, _KERNELS):
        field.addcmul_(spectra[:, k, None], kernels[k])

    # Zero-padding the spectrum interpolates from the mesh to the rays. Rows outside the image are never made.
    fine, half = nodes * grid.supersampling, nodes // 2
    padded = field.new_zeros(len(field), 2, half + 1, fine)
    padded[..., :half], padded[..., -half:] = field[:, :, :half].mT, field[:, :, half:].mT
    rows = torch.fft.ifft(padded, norm="forward")[..., : len(y)]
    return torch.fft.irfft(rows.mT, fine, norm="forward")[..., : len(x)]


def _spread(position: Tensor, nodes: int) -> tuple[Tensor, Tensor]:
    """The three nearest nodes and their quadratic-spline weights, each [B, 3, N]."""
    nearest = position.round()
    offset = position - nearest
    weights = torch.stack([(0.5 - offset) ** 2 / 2, 0.75 - offset**2, (0.5 + offset) ** 2 / 2], 1)
    index = nearest[:, None] + torch.arange(-1, 2, device=position.device)[:, None]
    return (index - nodes * (index / nodes).floor()).long(), weights


@lru_cache(maxsize=32)
def _kernel_spectra(mixture: _Mixture, pixel_scale: float, nodes: int) -> Tensor:
    """[kernels, 2, nodes, nodes/2 + 1]: each kernel's α_x and α_y, with the deposit's smoothing undone."""
    fine, device = 8, mixture.widths.device
    offset = torch.fft.fftfreq(nodes * fine, 1 / (nodes * pixel_scale), dtype=torch.float64, device=device)
    # The last 8 pixels before the mesh wraps are beyond every ray: fade out there, so that nothing rings.
    fade = torch.sin(math.pi / 2 * ((nodes / 2 - offset.abs() / pixel_scale) / 8).clamp(0, 1)) ** 2
    bell = fade * torch.exp(-0.5 * (offset / mixture.widths[:, None]) ** 2)
    frequency = torch.fft.fftfreq(nodes, dtype=torch.float64, device=device)
    band, window = (frequency * nodes).round().long(), (frequency.abs() < 0.5) / torch.sinc(frequency) ** 3
    even, odd = (torch.fft.fft(curve, norm="forward")[:, band] * window for curve in (bell, bell * offset))
    along_y, along_x = torch.stack([even, odd]), torch.stack([odd, even])[..., : nodes // 2 + 1]
    weights = mixture.kernel_weights.to(even.dtype)
    return torch.einsum("kg,cgy,cgx->kcyx", weights, along_y, along_x).to(torch.complex64).contiguous()

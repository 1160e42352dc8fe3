"""From a scene to the light on a ray grid, before the PSF."""

import math
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional

from simlens.lensing import twist
from simlens.lensing.field_haloes import FieldHaloes
from simlens.lensing.grid import Grid
from simlens.lensing.halo_field import AngularHaloes, direct_deflection, fast_deflection
from simlens.lensing.scene import Lens, LensLight, Scene, Source, Subhaloes
from simlens.lensing.smooth_field import interpolated
from simlens.profiles import multipoles, power_law

_ANTIALIAS = 0.4
"""Sources are smoothed by a Gaussian of this many ray spacings, since the rays cannot sample finer detail."""
_DE_VAUCOULEURS = 7.669249
RIPPLES = (
    (0, 0.7, 1),
    (0, 3, 0.1),
    (1, 1.5, 0.1),
    (2, 0.7, 1),
    (2, 3, 0.15),
    (3, 2, 0.05),
    (4, 1.5, 0.15),
    (6, 2, 0.03),
)
"""Of a real galaxy's light: angular order, radians per e-fold of radius, and relative size."""


@dataclass(frozen=True)
class Plan:
    """The sizes that depend on a scene's values. Read on the host first, so that the device never reports back."""

    exact: bool
    terms: int
    harmonics: int
    """The highest circular harmonic of the multipoles; 0 without any."""
    flattest: float
    offset: float
    """The largest |x| or |y| of a lens."""
    reach: float
    """The largest |x| or |y| of a subhalo."""
    has_sheet: bool
    field_reach: float = 0.0
    """The largest |x| or |y| of a field halo."""
    has_field_sheet: bool = False
    field_density: float = 0.0
    """The largest convergence, on any plane, of one kpc at the density of the universe."""

    @classmethod
    def of(cls, scene: Scene, exact: bool = False) -> Self:
        lens = scene.lens
        flattest = float(lens.axis_ratio.detach().min())
        harmonics = 0
        if lens.multipole_amplitude.requires_grad or lens.multipole_amplitude.any():
            tail = power_law.series_length(flattest, 1e-11 if exact else 1e-5) if lens.elliptical_multipoles else 0
            harmonics = max(multipoles.ORDERS) + 2 * tail
        offset = float(torch.stack([lens.x, lens.y]).detach().abs().max())
        terms = power_law.series_length(flattest, 1e-10 if exact else 3e-6)
        extents, density = (*_extent(scene.subhaloes), *_extent(scene.field_haloes)), 0.0
        if scene.field_haloes is not None and (planes := scene.field_haloes.planes).lever.numel():
            density = float((planes.density_of_universe * planes.kpc_per_arcsec**2 / planes.critical_density).max())
        return cls(exact, terms, harmonics, flattest, offset, *extents, density)


def _extent(haloes: Subhaloes | FieldHaloes | None) -> tuple[float, bool]:
    """Their largest |x| or |y|, and whether they have a sheet."""
    if haloes is None:
        return 0.0, False
    limits = [*haloes.x.detach().aminmax(), *haloes.y.detach().aminmax()] if haloes.x.numel() else [torch.zeros(())]
    return float(torch.stack(limits).abs().max()), bool(haloes.sheet.any())


def smooth_deflection(lens: Lens, x: Tensor, y: Tensor, terms: int, harmonics: int) -> tuple[Tensor, Tensor]:
    """The deflection of power law, multipoles, twist, satellite and shear at rays that broadcast to [B, rows, columns].

    The shear vanishes at the origin of x and y.
    """
    each = lens[:, None, None]
    offset_x, offset_y = x - each.x, y - each.y
    total_x, total_y = power_law.deflection(
        offset_x, offset_y, each.einstein_radius, each.slope, each.axis_ratio, each.position_angle, terms
    )
    if harmonics:
        flattening = each.axis_ratio if lens.elliptical_multipoles else torch.ones_like(each.axis_ratio)
        series = multipoles.harmonics(each.multipole_amplitude, each.multipole_angle, each.slope, flattening, harmonics)
        extra_x, extra_y = multipoles.deflection(
            offset_x, offset_y, each.einstein_radius, each.slope, each.position_angle, series
        )
        total_x, total_y = total_x.add_(extra_x), total_y.add_(extra_y)
    if each.shape_gradient is not None:
        shape = each.einstein_radius, each.slope, each.axis_ratio, each.position_angle
        extra_x, extra_y = twist.deflection(offset_x, offset_y, *shape, *each.shape_gradient.unbind(-1))
        total_x, total_y = total_x.add_(extra_x), total_y.add_(extra_y)
    if lens.satellite is not None:
        extra_x, extra_y = lens.satellite.deflection(x, y)
        total_x, total_y = total_x.add_(extra_x), total_y.add_(extra_y)
    return (
        total_x.add_(each.shear_1 * x).add_(each.shear_2 * y),
        total_y.add_(each.shear_2 * x).sub_(each.shear_1 * y),
    )


def trace_smooth(lens: Lens, grid: Grid, plan: Plan) -> Tensor:
    """[B, 2, rows, columns]: the x and y at which each ray meets the source plane if there are no subhaloes."""
    if lens.satellite is not None:  # It is too small to be interpolated.
        x, y = grid.axes(lens.x)
        pull = torch.stack(lens.satellite.deflection(x[None], y[:, None]), 1)
        return trace_smooth(replace(lens, satellite=None), grid, plan) - pull

    def landing(x: Tensor, y: Tensor) -> Tensor:
        deflection_x, deflection_y = smooth_deflection(lens, x, y, plan.terms, plan.harmonics)
        return torch.stack([x - deflection_x, y - deflection_y], 1)

    if not plan.exact:
        return interpolated(landing, lens.x, lens.y, grid, plan.offset, plan.flattest)
    x, y = grid.axes(lens.x)
    return landing(x[None], y[:, None])


def perturb(rays: Tensor, scene: Scene, grid: Grid, plan: Plan) -> Tensor:
    """`rays` of the smooth lens, moved by the scene's subhaloes and their sheet."""
    if scene.subhaloes is None:
        return rays
    x, y = grid.axes(rays)
    for haloes in AngularHaloes.by_profile(scene.subhaloes, scene.geometry) if scene.subhaloes.x.shape[1] else []:
        if plan.exact:
            rays = rays - torch.stack(direct_deflection(haloes, x[None], y[:, None]), 1)
        else:
            rays = rays - fast_deflection(haloes, grid, plan.reach)
    if plan.has_sheet:
        offset = torch.broadcast_tensors(x - scene.lens.x[:, None, None], y[:, None] - scene.lens.y[:, None, None])
        rays = rays - (scene.subhaloes.sheet / scene.geometry.critical_density)[:, None, None, None] * torch.stack(
            offset, 1
        )
    return rays


def source_brightness(source: Source, grid: Grid) -> Tensor:
    """[B, n, n] stamps as the rays see them: without finer detail than they can sample, in e⁻/s per ray."""
    size = source.stamp.shape[-1]
    index = torch.arange(size, dtype=source.stamp.dtype, device=source.stamp.device)
    sharpness = -0.5 * (source.stamp_scale / (_ANTIALIAS * grid.spacing)) ** 2
    blur = ((index - index[:, None]) ** 2 * sharpness[:, None, None]).clamp(min=-25).exp()
    blur = blur / blur.sum(1, keepdim=True)
    per_ray = source.flux * (grid.spacing / source.stamp_scale) ** 2
    if source.knots is not None:
        per_ray = per_ray * (1 - source.knots.share.sum(1))
    return blur @ source.stamp @ blur.mT * per_ray[:, None, None]


def lensed_light(brightness: Tensor, source: Source, rays: Tensor) -> Tensor:
    """[B, rows, columns] e⁻/s per ray from the source, whose `brightness` is read bilinearly where `rays` land."""
    unit = 2 / (brightness.shape[-1] * source.stamp_scale)
    cos, sin = unit * source.angle.cos(), unit * source.angle.sin()
    from_x = torch.stack([source.parity * cos, -sin], 1)[..., None, None]
    from_y = torch.stack([source.parity * sin, cos], 1)[..., None, None]
    origin = from_x * source.x[:, None, None, None] + from_y * source.y[:, None, None, None]
    stamp_position = (from_x * rays[:, :1]).addcmul_(from_y, rays[:, 1:]).sub_(origin)
    sampled = functional.grid_sample(brightness[:, None], stamp_position.permute(0, 2, 3, 1), align_corners=False)
    return sampled[:, 0]


def lensed_knots(source: Source, rays: Tensor, grid: Grid) -> Tensor:
    """[B, rows, columns] e⁻/s per ray from the source's knots."""
    assert source.knots is not None
    centre = torch.stack([source.x, source.y], 1)[..., None, None]
    return source.knots.brightness(rays - centre) * (source.flux[:, None, None] * grid.spacing**2)


def galaxy_light(light: LensLight, lens: Lens, grid: Grid) -> Tensor:
    """[B, H, W] e⁻/s per pixel from the lens galaxy. Its cusp is softened over a quarter of a ray spacing."""
    if light.components is not None:
        return light.components.image(grid) * light.flux[:, None, None]
    x, y = grid.axes(lens.x)
    each, radius = lens[:, None, None], light.half_light_radius[:, None, None]
    x, y = (x - each.x) / radius, (y[:, None] - each.y) / radius
    cos, sin, root = each.position_angle.cos(), each.position_angle.sin(), each.axis_ratio.sqrt()
    major, minor = root * cos * x + root * sin * y, cos / root * y - sin / root * x
    squared = (major * major).addcmul_(minor, minor).add_((grid.spacing / 4 / radius) ** 2)
    return grid.pixelate(de_vaucouleurs(squared)) * (light.flux[:, None, None] * (grid.spacing / radius) ** 2)


def de_vaucouleurs(squared_radius: Tensor) -> Tensor:
    """The share of a galaxy's light per unit area, with lengths in half-light radii."""
    log_peak = math.log(_DE_VAUCOULEURS**8 / (math.pi * math.factorial(8)))
    return (log_peak - _DE_VAUCOULEURS * squared_radius.rsqrt().rsqrt().sqrt()).exp_()


def galaxy_structure(ripples: Tensor, lens: Lens, grid: Grid) -> Tensor:
    """[B, H, W] factors on the galaxy's light, for the cosine and sine amplitudes [B, 2, n] of the `RIPPLES`."""
    x, y = replace(grid, supersampling=1).axes(lens.x)
    x, y = x - lens.x[:, None, None], y[:, None] - lens.y[:, None, None]
    place = torch.stack([torch.atan2(y, x), (x**2 + y**2 + grid.pixel_scale**2).log() / 2], 1).flatten(2)
    table = torch.tensor(RIPPLES, dtype=ripples.dtype).to(ripples.device, non_blocking=True)
    phase = table[:, :2] @ place + torch.atan2(ripples[:, 1], ripples[:, 0])[..., None]
    amplitude = ripples.norm(dim=1) * table[:, 2] / math.sqrt(2)
    return (amplitude[:, None] @ phase.cos_()).exp_().view(-1, grid.height, grid.width)

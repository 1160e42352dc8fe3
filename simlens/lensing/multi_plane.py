"""Rays through several planes: field haloes in front, the lens with its subhaloes, and field haloes behind.

Every plane deflects a ray where the earlier planes have sent it, so haloes act on one another as they do on the sky.
The fast path makes each plane's deflection on a regular grid, and reads it where the rays cross that plane.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from operator import methodcaller

import torch
from torch import Tensor
from torch.nn import functional

from simlens.lensing.cosmology import Geometry
from simlens.lensing.field_haloes import FieldHaloes, peak_mass_and_radius
from simlens.lensing.grid import Grid
from simlens.lensing.halo_field import AngularHaloes, diffuse_deflection, direct_deflection, fast_deflection
from simlens.lensing.ray_tracing import Plan, perturb, smooth_deflection, trace_smooth
from simlens.lensing.scene import Scene, Subhaloes

_MARGIN = 0.2
"""Arcsec about the image. Haloes in front seldom push a ray further out than that."""
_COARSEST_MESH, _FINE = 0.1, 3
"""Field haloes are wide, so their mesh may have cells of two pixels, up to so many arcsec. Each has so many points."""
_WEAK_PLANE = 5.5e-8
"""Of `Plan.field_density`: about that of a lens at z = 0.25 with a source at 0.8."""
_EXPONENTIAL = 1.678347
"""The half-light radius of an exponential disc, in scale lengths."""

Deflection = Callable[[Tensor], Tensor]
"""From the rays on a plane to their deflection as the source sees it, both [B, 2, rows, columns] in arcsec."""


def trace(scene: Scene, grid: Grid, plan: Plan) -> tuple[Tensor, Tensor]:
    """Where rays meet the source without any halo, and with them all. Each is [B, 2, rows, columns].

    The second may cover only the middle of the image, if no other ray meets any light.
    """
    haloes = scene.field_haloes
    if haloes is None or not (haloes.x.shape[2] or plan.has_field_sheet):
        smooth = trace_smooth(scene.lens, grid, plan)
        return smooth, perturb(smooth, scene, grid, plan)
    sets = angular(haloes)
    if plan.exact:
        planes, lens = _exact_planes(scene, haloes, sets), _exact_lens(scene, plan)
        return trace_smooth(scene.lens, grid, plan), _landing(haloes, planes, lens, grid)
    wide = trace_smooth(scene.lens, _widened(grid), plan)
    smooth = _middle(wide, grid)

    def landing(window: Grid) -> Tensor:
        half = max(window.height, window.width) * grid.pixel_scale / 2
        planes = _fast_planes(scene, haloes, sets, half if window != grid else max(half, plan.field_reach), grid, plan)
        return _landing(haloes, planes, _fast_lens(scene, _middle(wide, _widened(window)), window, plan), window)

    # Arcs often fill a third of the image. A GPU traces all of it, as the host would have to wait to learn which.
    if smooth.is_cpu and (window := _lit_window(scene, smooth, shift := _largest_shift(scene, sets), grid)) != grid:
        perturbed = landing(window)
        if (
            (_rim(perturbed) - _rim(_middle(smooth, window))).norm(dim=1).amax(1) < shift
        ).all():  # Sheets, or very many light haloes, may pull harder.
            return smooth, perturbed
    return smooth, landing(grid)


def _landing(haloes: FieldHaloes, planes: list[Deflection], lens: Deflection, grid: Grid) -> Tensor:
    """A ray runs straight between planes, and its position is linear in `lever`, which is 0 at the source."""
    levers = _levers(haloes).mT[..., None, None, None]
    crossing = landing = _rays(grid, levers).expand(len(haloes), -1, -1, -1)
    for plane, deflection in enumerate([*planes[: haloes.in_front], lens, *planes[haloes.in_front :]]):
        crossing = landing.lerp(crossing, levers[plane] / levers[plane - 1]) if plane else crossing
        landing = landing - deflection(crossing)
    return landing


def galaxies(scene: Scene, smooth: Tensor, grid: Grid) -> Tensor:
    """[B, rows, columns] e⁻/s per ray from the haloes' galaxies, for a `scene` on the host.

    Those behind the lens are lensed by it, through its `smooth` rays. Other haloes would move them by milliarcseconds.
    """
    light = scene.halo_light
    assert light is not None
    image, slot = light.flux.nonzero().unbind(1)
    one, lever = light[image, slot], torch.ones(len(image), dtype=light.x.dtype)
    if scene.field_haloes is not None:
        lever = _levers(scene.field_haloes)[image, one.plane].clamp(max=1)
    # No galaxy is drawn smaller than the rays can sample.
    length = (one.half_light_radius**2 + (1.5 * grid.spacing) ** 2).sqrt() / _EXPONENTIAL
    table = torch.stack([one.x, one.y, lever, -1 / length, one.flux / (2 * math.pi) * (grid.spacing / length) ** 2])
    x, y, lever, slope, peak = table.to(smooth.device, smooth.dtype, non_blocking=True)[..., None, None]
    image = image.to(smooth.device, non_blocking=True)
    rays = smooth[image].lerp(_rays(grid, smooth), lever[:, None])
    radius = (rays[:, 0] - x).square_().add_((rays[:, 1] - y).square_()).add_(1e-12).sqrt_()
    return torch.zeros_like(smooth[:, 0]).index_add(0, image, (radius * slope).clamp_(min=-25).exp() * peak)


def _rim(rays: Tensor) -> Tensor:
    return torch.cat([rays[..., 0, :], rays[..., -1, :], rays[..., 0], rays[..., -1]], 2)


def _levers(haloes: FieldHaloes) -> Tensor:
    """[B, P + 1], with the lens's own."""
    lever = haloes.planes.lever
    return torch.cat([lever[:, : haloes.in_front], torch.ones_like(lever[:, :1]), lever[:, haloes.in_front :]], 1)


def _widened(grid: Grid) -> Grid:
    margin = 2 * math.ceil(_MARGIN / grid.pixel_scale)
    return replace(grid, height=grid.height + margin, width=grid.width + margin)


def _middle(values: Tensor, grid: Grid, across: int = 0, up: int = 0) -> Tensor:
    """The part of `values` that lies on the smaller `grid`, or so many rays beside that."""
    rows, columns = grid.height * grid.supersampling, grid.width * grid.supersampling
    top, left = (values.shape[-2] - rows) // 2 + up, (values.shape[-1] - columns) // 2 + across
    return values[..., top : top + rows, left : left + columns]


def _largest_shift(scene: Scene, sets: list[AngularHaloes]) -> Tensor:
    """[B] arcsec by which the haloes may move a ray, unless they pull together."""
    x, pulls = torch.logspace(-4, 2, 30, dtype=torch.float64), []
    for some in sets + ([] if scene.subhaloes is None else AngularHaloes.by_profile(scene.subhaloes, scene.geometry)):
        strongest = float((some.profile.projected_mass(x) / x).max())
        pulls.append((some.strength / some.scale).reshape(len(scene), -1) * strongest)
    return 2 * torch.cat(pulls, 1).norm(dim=1) + 0.05


def _lit_window(scene: Scene, smooth: Tensor, shift: Tensor, grid: Grid) -> Grid:
    """The middle part of `grid` that holds every ray which lands within `shift` of the source."""
    source = scene.source
    axis = torch.arange(source.stamp.shape[-1]) - (source.stamp.shape[-1] - 1) / 2
    edge = (torch.hypot(axis, axis[:, None]) * (source.stamp != 0)).amax((1, 2)) + 1
    reach = edge * source.stamp_scale + shift + grid.pixel_scale
    if (knots := source.knots) is not None:
        reach = reach.maximum((knots.x.hypot(knots.y) + 4 * knots.radius).amax(1) + shift + grid.pixel_scale)
    rays = smooth[..., :: grid.supersampling, :: grid.supersampling]
    lit = torch.hypot(rays[:, 0] - source.x[:, None, None], rays[:, 1] - source.y[:, None, None]) < reach[:, None, None]
    sides = []
    for any_lit in lit.any(0).any(1), lit.any(0).any(0):
        first = int((any_lit | any_lit.flip(0)).byte().argmax())
        sides.append(len(any_lit) - 2 * max(0, first - 2))
    return replace(grid, height=sides[0], width=sides[1])


def _rays(grid: Grid, like: Tensor) -> Tensor:
    x, y = grid.axes(like)
    return torch.stack(torch.broadcast_tensors(x, y[:, None]))


def angular(haloes: FieldHaloes) -> list[AngularHaloes]:
    """In lensing units, [B × P, N]: one set for each profile."""
    planes = haloes.planes
    mass, radius = peak_mass_and_radius(haloes.mass, haloes.concentration, planes.density_of_universe[..., None])
    shapes = haloes.profile, haloes.concentration, haloes.collapsed
    alike = Subhaloes(mass, radius, haloes.x, haloes.y, haloes.sheet, *shapes)
    geometry = Geometry(planes.redshift, planes.redshift, planes.kpc_per_arcsec, planes.critical_density)
    flat = methodcaller("flatten", 0, 1)
    return AngularHaloes.by_profile(alike.map(flat), geometry.map(flat))


def _sheet(convergence: Tensor, rays: Tensor, scene: Scene) -> Tensor:
    return convergence[..., None, None, None] * (rays - torch.stack([scene.lens.x, scene.lens.y], 1)[..., None, None])


def _direct(haloes: list[AngularHaloes], convergence: Tensor, scene: Scene) -> Deflection:
    def deflection(rays: Tensor) -> Tensor:
        each = (torch.stack(direct_deflection(some, *rays.unbind(1)), 1) for some in haloes)
        return sum(each, _sheet(convergence, rays, scene))

    return deflection


def _exact_planes(scene: Scene, haloes: FieldHaloes, sets: list[AngularHaloes]) -> list[Deflection]:
    sheets = (haloes.sheet / haloes.planes.critical_density).mT
    return [_direct([some[p :: len(sheets)] for some in sets], sheet, scene) for p, sheet in enumerate(sheets)]


def _exact_lens(scene: Scene, plan: Plan) -> Deflection:
    def deflection(rays: Tensor) -> Tensor:
        x, y = rays.unbind(1)
        total = torch.stack(smooth_deflection(scene.lens, x, y, plan.terms, plan.harmonics), 1)
        if (own := scene.subhaloes) is None:
            return total
        sheet = own.sheet / scene.geometry.critical_density
        return total + _direct(AngularHaloes.by_profile(own, scene.geometry), sheet, scene)(rays)

    return deflection


def _fast_planes(
    scene: Scene, haloes: FieldHaloes, sets: list[AngularHaloes], half: float, grid: Grid, plan: Plan
) -> list[Deflection]:
    """For rays within `half` arcsec of the middle."""
    cell = min(2 * grid.pixel_scale, max(grid.pixel_scale, _COARSEST_MESH))
    # An error grows with a halo's convergence times the square of the cell, so weak lensing allows wider cells.
    cell *= 1.5 if plan.field_density < _WEAK_PLANE else 1
    side = 2 * math.ceil((half + _MARGIN) / cell)
    mesh = Grid(side, side, cell, _FINE)
    fields = _sheet((haloes.sheet / haloes.planes.critical_density).mT, _rays(mesh, haloes.x), scene)
    for some, method in zip(sets if haloes.x.shape[2] else [], (diffuse_deflection, fast_deflection), strict=False):
        fields += method(some, mesh, plan.field_reach).unflatten(0, (len(haloes), -1)).transpose(0, 1)
    # Bilinear reading blurs a field by a twelfth of its second differences on average, so they are taken off first.
    around = (fields[..., 1:-1, 2:] + fields[..., 1:-1, :-2]).add_(fields[..., 2:, 1:-1]).add_(fields[..., :-2, 1:-1])
    fields[..., 1:-1, 1:-1].mul_(4 / 3).sub_(around, alpha=1 / 12)
    return [partial(_read, field, mesh) for field in fields]


def _fast_lens(scene: Scene, smooth: Tensor, grid: Grid, plan: Plan) -> Deflection:
    """From the `smooth` rays of the widened `grid`."""
    wider = _widened(grid)
    straight = _rays(wider, smooth)
    field = straight - perturb(smooth, scene, wider, plan)

    def deflection(rays: Tensor) -> Tensor:
        # Bilinear reading misses the lens's curvature, which matters as the lens is so strong. So that is put back.
        step = ((rays - _middle(straight, grid)) / grid.spacing).abs_().frac_()
        missed, total = step.addcmul_(step, step, value=-1), _read(field, wider, rays)
        for axis, (across, up) in enumerate([(1, 0), (0, 1)]):
            beside = _middle(smooth, grid, across, up) + _middle(smooth, grid, -across, -up)
            total.addcmul_(beside.sub_(_middle(smooth, grid), alpha=2), missed[:, axis, None], value=0.5)
        return total

    return deflection


def _read(field: Tensor, grid: Grid, rays: Tensor) -> Tensor:
    """`field`, which is given at the rays of `grid`, at `rays`."""
    place = rays * (2 / (grid.width * grid.pixel_scale))
    if grid.height != grid.width:
        place[:, 1] *= grid.width / grid.height
    return functional.grid_sample(field, place.permute(0, 2, 3, 1), padding_mode="border", align_corners=False)

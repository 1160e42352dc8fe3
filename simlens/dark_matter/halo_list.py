"""Haloes as one flat list over many lenses, and how they become the planes of a scene."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from scipy.special import ndtri

from simlens.dark_matter import concentration, field, galaxies
from simlens.dark_matter.model import DarkMatter, Parameters
from simlens.dark_matter.sightlines import Sightlines
from simlens.dark_matter.subhaloes import radii, with_sheet
from simlens.lensing.field_haloes import TRUNCATION, FieldHaloes, HaloLight, peak_mass_and_radius, r_200
from simlens.lensing.scene import Scene, Subhaloes
from simlens.profiles.haloes import HaloProfile, TruncatedNFW
from simlens.profiles.self_interacting import Collapsed, Cored

_SHEET_BINS = 18
_LIGHTEST_GALAXY = 1e8
"""M☉ of halo. A lighter one holds under 100 M☉ of stars."""


@dataclass(frozen=True)
class HaloList:
    """Each field has one entry for each halo."""

    image: np.ndarray
    plane: np.ndarray
    mass: np.ndarray
    """M☉: as the profile defines it on the lens's plane, and M200c on the others."""
    x: np.ndarray
    y: np.ndarray
    offset: np.ndarray
    """Dex by which it is more concentrated than the median."""
    stars: np.ndarray
    """The quantile of its stellar mass among haloes like it. At 0 it is dark."""
    collapsed: np.ndarray

    def __getitem__(self, rows: Any) -> Self:
        rows = np.flatnonzero(rows) if rows.dtype == bool else rows
        return type(self)(*(column.take(rows) for column in vars(self).values()))

    @classmethod
    def join(cls, lists: Sequence[Self]) -> Self:
        """One after the other."""
        return cls(*map(np.concatenate, zip(*(vars(one).values() for one in lists), strict=True)))

    def placed(
        self, scene: Scene, sightlines: Sightlines, model: DarkMatter, amounts: Parameters, is_population: bool
    ) -> Scene:
        """`scene` with these haloes and their galaxies. A whole population also gets its negative sheets."""
        haloes = self[(self.image * sightlines.plane_count + self.plane).argsort(stable=True)]
        own, outside = haloes[haloes.plane == sightlines.lens_plane], haloes[haloes.plane != sightlines.lens_plane]
        subhaloes, m200 = _subhaloes(own, sightlines, model, amounts)
        if is_population and model.haloes.compensate:
            subhaloes = Subhaloes.join(
                [_compensated(subhaloes, i, sightlines, model, amounts) for i in range(len(scene))]
            )
        light = None
        if model.haloes.light:
            hosts = [replace(own, mass=m200)[m200 > _LIGHTEST_GALAXY], outside[outside.mass > _LIGHTEST_GALAXY]]
            light = _light(HaloList.join(hosts), sightlines)
        field_haloes = _field_haloes(outside, sightlines, model, amounts, is_population)
        return replace(scene, subhaloes=subhaloes, field_haloes=field_haloes, halo_light=light)

    def without_satellites(self, sightlines: Sightlines, model: DarkMatter) -> Self:
        """Less the haloes whose galaxies `galaxies.noticed` would call satellites."""
        if not model.haloes.light:
            return self
        own, hosts = self.plane == sightlines.lens_plane, sightlines.hosts.take(self.image)
        m200 = np.where(own, subhalo_m200(self.mass, self.image, sightlines, model), self.mass)
        is_obvious = _flux(replace(self, mass=m200), sightlines) > galaxies.OBVIOUS * sightlines.flux_noise[self.image]
        reach = sightlines.radius(galaxies.SATELLITE_REACH)[self.image, self.plane]
        return self[~(is_obvious & (np.hypot(self.x - hosts.x, self.y - hosts.y) < reach))]


def field_profile(model: DarkMatter) -> HaloProfile:
    """Of the field haloes that have not collapsed."""
    return Cored(TRUNCATION) if model.name == "sidm" else TruncatedNFW(TRUNCATION)


def subhalo_m200(mass: np.ndarray, image: np.ndarray, sightlines: Sightlines, model: DarkMatter) -> np.ndarray:
    """M200c of the median cold NFW halo whose M_max is `mass`, at the redshift of lens `image`."""
    radius = concentration.r_max(mass, model.haloes.relation, sightlines.hosts.hubble_constant)
    density = sightlines.planes.density_of_universe.numpy()[image, sightlines.lens_plane]
    return concentration.m200_and_concentration(mass, radius, density)[0]


def _warmth(m200: np.ndarray, log_m_hm: np.ndarray, model: DarkMatter) -> np.ndarray | float:
    """The factor by which warm haloes are wider."""
    is_warm = model.haloes.warm_concentrations and log_m_hm.max(initial=-np.inf) > -np.inf
    return concentration.warm_inflation(m200, log_m_hm) if is_warm else 1.0


def _subhaloes(
    own: HaloList, sightlines: Sightlines, model: DarkMatter, amounts: Parameters
) -> tuple[Subhaloes, np.ndarray]:
    """And their M200c."""
    m200 = subhalo_m200(own.mass, own.image, sightlines, model)
    radius = radii(own.mass, sightlines.hosts.take(own.image), model.haloes) * 10**-own.offset
    columns = [own.mass, radius * _warmth(m200, amounts.log_m_hm[own.image], model), own.x, own.y]
    if model.name == "sidm":
        density = sightlines.planes.density_of_universe.numpy()[own.image, sightlines.lens_plane]
        columns += [concentration.m200_and_concentration(own.mass, columns[1], density)[1], own.collapsed]
    mass, radius_of, x, y, *more = Subhaloes.packed(own.image, (len(sightlines),), columns)
    return Subhaloes(mass, radius_of, x, y, mass.new_zeros(len(mass)), model.haloes.shape, *more), m200


def _compensated(
    subhaloes: Subhaloes, image: int, sightlines: Sightlines, model: DarkMatter, amounts: Parameters
) -> Subhaloes:
    function = model.mass_function_at(float(amounts.f_sub[image]), float(amounts.log_m_hm[image]))
    return with_sheet(subhaloes[image], sightlines.hosts.take(np.array([image])), model.haloes, function)


def _field_haloes(
    outside: HaloList, sightlines: Sightlines, model: DarkMatter, amounts: Parameters, has_sheets: bool
) -> FieldHaloes:
    count, others = sightlines.plane_count, np.arange(sightlines.plane_count) != sightlines.lens_plane
    median = field.at_mass(sightlines.log_concentration, outside.image * count + outside.plane, np.log10(outside.mass))
    shape = 10 ** (median + outside.offset) * model.haloes.concentration_factor
    columns = [
        outside.mass,
        shape / _warmth(outside.mass, amounts.log_m_hm[outside.image], model),
        outside.x,
        outside.y,
    ]
    place = outside.image * (count - 1) + outside.plane - (outside.plane > sightlines.lens_plane)
    mass, shapes, x, y, *collapsed = FieldHaloes.packed(
        place, (len(sightlines), count - 1), columns + [outside.collapsed] * (model.name == "sidm")
    )
    sheet = -mean_density(sightlines, model, amounts)[:, others] if has_sheets else mass.new_zeros(mass.shape[:2])
    planes = sightlines.planes.map(lambda column: column[:, others])
    return FieldHaloes(mass, shapes, x, y, sheet, planes, sightlines.lens_plane, field_profile(model), *collapsed)


def mean_density(sightlines: Sightlines, model: DarkMatter, amounts: Parameters) -> torch.Tensor:
    """[B, P] M☉ / arcsec² that each plane's field haloes are expected to put at the middle of its disc.

    That is less than their whole mass per area, since a heavy halo is wider than the disc.
    """
    edges = np.linspace(max(field.LOG_MASS[0], model.log_m_cutoff or 0), field.LOG_MASS[-1], _SHEET_BINS + 1)
    log_mass, log_m_hm = (edges[1:] + edges[:-1]) / 2, amounts.log_m_hm[:, None, None]
    row, mass = np.arange(sightlines.area.size).reshape(*sightlines.area.shape, 1), 10**log_mass
    number = 10 ** field.at_mass(sightlines.log_per_dex, row, log_mass) * field.warm_suppression(mass, log_m_hm)
    median = 10 ** field.at_mass(sightlines.log_concentration, row, log_mass) * model.haloes.concentration_factor
    shape, planes = torch.from_numpy(median / _warmth(mass, log_m_hm, model)), sightlines.planes[..., None]
    peak, radius = peak_mass_and_radius(torch.from_numpy(mass), shape, planes.density_of_universe)
    reach = torch.from_numpy(sightlines.radius())[..., None] * planes.kpc_per_arcsec / radius
    inside = (profile := field_profile(model)).projected_mass(reach * profile.radius_per_scale)
    if model.name == "sidm":
        dense = Collapsed().projected_mass(reach * Collapsed.radius_per_scale) * Collapsed.mass_factor(shape)
        inside = inside.lerp(dense, torch.from_numpy(amounts.collapsed_fraction)[:, None, None])
    number *= np.diff(edges) * amounts.field_amplitude[:, None, None]
    return (torch.from_numpy(number) * peak * inside).sum(2)


def _flux(hosts: HaloList, sightlines: Sightlines) -> np.ndarray:
    """Of haloes whose `mass` is M200c."""
    stars = galaxies.stellar_mass(hosts.mass) * 10 ** (galaxies.SCATTER * ndtri(hosts.stars))
    return stars * sightlines.flux_per_solar_mass[hosts.image, hosts.plane]


def _light(hosts: HaloList, sightlines: Sightlines) -> HaloLight:
    where, flux = (hosts.image, hosts.plane), _flux(hosts, sightlines)
    size = r_200(hosts.mass, sightlines.planes.density_of_universe.numpy()[where])
    radius = galaxies.RADIUS_SHARE * size / sightlines.planes.kpc_per_arcsec.numpy()[where]
    shown = np.flatnonzero(flux > galaxies.FAINTEST * sightlines.flux_noise[hosts.image])
    shown = shown[hosts.image[shown].argsort(stable=True)]
    columns = [column[shown] for column in (flux, radius, hosts.x, hosts.y, hosts.plane)]
    return HaloLight(*HaloLight.packed(hosts.image[shown], (len(sightlines),), columns))

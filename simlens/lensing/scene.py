"""The truth behind a batch of B images. Angles are in arcsec from the image centre, or radians from +x."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from simlens.lensing.cosmology import Geometry
from simlens.lensing.field_haloes import FieldHaloes, HaloLight
from simlens.lensing.knots import Knots
from simlens.lensing.satellite import Satellite
from simlens.lensing.sersic import Sersics
from simlens.profiles import power_law
from simlens.profiles.haloes import NFW, HaloProfile, cold_r_max
from simlens.runtime.batch import Batch, Padded
from simlens.runtime.devices import map_chunks
from simlens.runtime.errors import InputError

if TYPE_CHECKING:
    from simlens.sources.library import SourceLibrary

Value = ArrayLike | Tensor
MAX_SUBHALOES = 1_000_000
"""Per image. CDM at f_sub = 0.1 puts about 10,000 in a massive lens."""
_HALOES_PER_CORE = 2**16


def _columns(*values: Value) -> list[Tensor]:
    """Numbers, arrays and tensors as float64 columns of one length."""
    columns = [torch.atleast_1d(torch.as_tensor(value, dtype=torch.float64)) for value in values]
    if not all(column.isfinite().all() for column in columns):
        raise InputError("A scene's parameters must be finite.")
    return list(torch.broadcast_tensors(*columns))


@dataclass(frozen=True)
class Lens(Batch):
    """An elliptical power law with external shear and multipoles. Fields are [B] unless stated."""

    einstein_radius: Tensor
    slope: Tensor
    axis_ratio: Tensor
    position_angle: Tensor
    x: Tensor
    y: Tensor
    shear_1: Tensor
    shear_2: Tensor
    multipole_amplitude: Tensor
    """[B, 3] fractions of the convergence, for orders 1, 3 and 4."""
    multipole_angle: Tensor
    """[B, 3] from the major axis."""
    elliptical_multipoles: bool = False
    shape_gradient: Tensor | None = None
    """[B, 2] the turn of the major axis, and the change in axis ratio, per e-fold of radius. The fields above hold
    at the Einstein radius."""
    satellite: Satellite | None = None

    @classmethod
    def of(
        cls,
        einstein_radius: Value,
        *,
        slope: Value = 2.0,
        axis_ratio: Value = 1.0,
        position_angle: Value = 0.0,
        x: Value = 0.0,
        y: Value = 0.0,
        shear_1: Value = 0.0,
        shear_2: Value = 0.0,
        multipole_amplitude: Value = (0.0, 0.0, 0.0),
        multipole_angle: Value = (0.0, 0.0, 0.0),
        elliptical_multipoles: bool = False,
    ) -> Self:
        """Lenses from numbers or arrays, which broadcast.

        `einstein_radius` and the centre `x`, `y` are in arcsec. The density falls as r^−`slope`, so 2 is isothermal.
        `position_angle` is of the major axis, in radians anticlockwise from +x. Multipoles are of orders 1, 3 and 4.
        """
        columns = _columns(einstein_radius, slope, axis_ratio, position_angle, x, y, shear_1, shear_2)
        radius, gamma, ratio = columns[:3]
        if not ((radius > 0) & (gamma > 1) & (gamma < 3) & (ratio >= 0.1) & (ratio <= 1)).all():
            raise InputError("A lens needs einstein_radius > 0, 1 < slope < 3 and 0.1 ≤ axis_ratio ≤ 1.")
        columns += [value.expand(len(radius), 3) for value in _columns(multipole_amplitude, multipole_angle)]
        return cls(*columns, elliptical_multipoles=elliptical_multipoles)  # type: ignore[misc, arg-type]


@dataclass(frozen=True)
class Source(Batch):
    """A library galaxy placed in the source plane."""

    stamp: Tensor
    """[B, n, n], summing to 1."""
    galaxy: Tensor
    """Index into the library."""
    stamp_scale: Tensor
    """Arcsec per stamp pixel."""
    half_light_radius: Tensor
    flux: Tensor
    """Unlensed, in e⁻/s."""
    x: Tensor
    y: Tensor
    angle: Tensor
    parity: Tensor
    """−1 for a mirrored galaxy, else 1."""
    knots: Knots | None = None

    @classmethod
    def of(
        cls,
        library: "SourceLibrary",
        galaxy: Value,
        *,
        half_light_radius: Value = 0.15,
        flux: Value = 5.0,
        x: Value = 0.0,
        y: Value = 0.0,
        angle: Value = 0.0,
        parity: Value = 1.0,
    ) -> Self:
        """Sources from numbers or arrays, which broadcast.

        `galaxy` is a row of `library`, which is scaled to `half_light_radius` in arcsec and to an unlensed `flux` in
        e⁻/s, mirrored if `parity` is −1, turned anticlockwise by `angle` in radians, and put at `x`, `y` in arcsec.
        """
        index, radius, *placement = _columns(galaxy, half_light_radius, flux, x, y, angle, parity)
        if not ((radius > 0) & (index >= 0) & (index < len(library))).all():
            raise InputError(f"A source needs half_light_radius > 0 and 0 ≤ galaxy < {len(library)}.")
        index = index.long()
        stamp, scale = library.stamps.index_select(0, index), radius / library.half_light_radius[index]
        return cls(stamp, index, scale, radius, *placement)  # type: ignore[arg-type]


@dataclass(frozen=True)
class LensLight(Batch):
    """A de Vaucouleurs galaxy with the centre and shape of the lens, unless it has `components`."""

    flux: Tensor
    """e⁻/s."""
    half_light_radius: Tensor
    components: Sersics | None = None
    """[B, 2] a bulge and a disc, whose fluxes are shares of `flux`."""
    ripples: Tensor | None = None
    """[B, 2, n] amplitudes for `ray_tracing.galaxy_structure`."""

    @classmethod
    def of(cls, flux: Value, half_light_radius: Value) -> Self:
        """Lens galaxies from a `flux` in e⁻/s and a `half_light_radius` in arcsec, as numbers or arrays."""
        fluxes, radii = _columns(flux, half_light_radius)
        return cls(fluxes, radii)


@dataclass(frozen=True)
class Subhaloes(Padded):
    """Up to N haloes per image, [B, N]. Shorter rows are padded with zero mass."""

    mass: Tensor
    """M☉, as the profile defines it."""
    radius: Tensor
    """kpc, as the profile defines it: r_max for NFW."""
    x: Tensor
    y: Tensor
    sheet: Tensor
    """[B] uniform surface density in M☉ / arcsec² about the lens, negative where it offsets the haloes."""
    profile: HaloProfile = field(default_factory=NFW)
    concentration: Tensor | None = None
    """r200 / r_s, which only `collapsed` needs."""
    collapsed: Tensor | None = None
    """True for a halo that has the `Collapsed` profile instead."""

    PADDING = (("mass", 0), ("radius", 1), ("x", 0), ("y", 0), ("concentration", 1), ("collapsed", 0))

    @classmethod
    def of(
        cls, mass: Value, x: Value, y: Value, radius: Value | None = None, profile: HaloProfile | None = None
    ) -> Self:
        """Haloes from numbers, [N] arrays (one image) or [B, N] arrays.

        `mass` is in M☉, `x` and `y` in arcsec, and `radius` in kpc. The defaults are NFW haloes with the r_max of CDM.
        """
        if radius is None:
            radius = cold_r_max(torch.as_tensor(mass).detach().clamp(min=1).cpu().numpy())
        masses, radii, xs, ys = (torch.atleast_2d(column) for column in _columns(mass, radius, x, y))
        if masses.shape[1] > MAX_SUBHALOES or not ((masses >= 0) & (radii > 0)).all():
            raise InputError(f"Subhaloes need mass ≥ 0 and radius > 0, and at most {MAX_SUBHALOES:,} fit an image.")
        return cls(masses, radii, xs, ys, masses.new_zeros(len(masses)), profile or NFW())

    @classmethod
    def padded(cls, rows: Sequence[np.ndarray], profile: HaloProfile | None = None) -> Self:
        """From one [4, n] array of mass, radius, x and y per image."""
        haloes = np.hstack(rows)
        return cls.ragged(np.array([row.shape[1] for row in rows]), lambda _, span: haloes[:, span], profile)

    @classmethod
    def ragged(
        cls, counts: np.ndarray, haloes: Callable[[slice, slice], Iterable[np.ndarray]], profile: HaloProfile | None
    ) -> Self:
        """Images with `counts` haloes each, filled in by all cores.

        `haloes(images, span)` gives the mass, radius, x and y of the haloes of some consecutive images, which lie
        at `span` if all the batch's haloes are laid end to end.
        """
        table, first = np.zeros((4, len(counts), counts.max())), np.r_[0, counts.cumsum()]
        step = max(1, _HALOES_PER_CORE * len(counts) // max(1, first[-1]))

        def fill(start: int) -> None:
            images = slice(start, min(start + step, len(counts)))
            filled, span = np.arange(table.shape[2]) < counts[images, None], slice(first[start], first[images.stop])
            table[1, images] = 1
            for column, values in zip(table[:, images], haloes(images, span), strict=True):
                column[filled] = values

        map_chunks(fill, range(0, len(counts), step), torch.device("cpu"))
        mass, radius, x, y = torch.from_numpy(table)
        return cls(mass, radius, x, y, mass.new_zeros(len(counts)), profile or NFW())

    @property
    def count(self) -> Tensor:
        """[B] haloes in each image."""
        return (self.mass > 0).sum(1)


@dataclass(frozen=True)
class Flaws(Batch):
    """What is wrong with each image, and stays so under any noise. Fields are [B] unless stated."""

    psf_error: Tensor
    """[B, 3] the true PSF's fractional excess in size over the stated one, and two components of its ellipticity."""
    depth: Tensor
    """The image's exposure over the instrument's."""
    noise_scatter: Tensor
    """The pixels' true σ over that of the noise map."""
    sky: Tensor
    """[B, 3] the sky left in the middle of the image, in e⁻/s per pixel, and its slopes per arcsec of x and y."""
    cosmic_ray_seed: Tensor
    """0 for an image without cosmic rays and hot pixels."""


@dataclass(frozen=True)
class Scene(Batch):
    """Everything on the sky. A part with one row serves the whole batch."""

    lens: Lens
    source: Source
    geometry: Geometry
    subhaloes: Subhaloes | None = None
    light: LensLight | None = None
    field_haloes: FieldHaloes | None = None
    halo_light: HaloLight | None = None
    neighbours: Sersics | None = None
    """Unlensed galaxies and stars in e⁻/s, with any satellite's light first."""
    flaws: Flaws | None = None

    def __post_init__(self) -> None:
        sizes = {name: len(part) for name, part in self._parts().items()}
        size = max(sizes.values())
        for name, part in self._parts().items():
            if sizes[name] == 1 < size:
                object.__setattr__(self, name, part.map(lambda tensor: tensor.expand(size, *tensor.shape[1:])))
            elif sizes[name] != size:
                raise InputError(f"The parts of a scene differ in length: {sizes}.")

    def with_subhaloes(self, subhaloes: Subhaloes | None) -> Self:
        """The same lenses and sources with these subhaloes, and with no other halo or halo's galaxy."""
        return replace(self, subhaloes=subhaloes, field_haloes=None, halo_light=None)

    def trimmed(self) -> Self:
        """Without the padding that only other rows of a larger batch needed."""
        haloes, light = self.field_haloes and self.field_haloes.trimmed(), self.halo_light and self.halo_light.trimmed()
        return replace(self, field_haloes=haloes, halo_light=light if light and light.x.shape[1] else None)

    @property
    def host_mass(self) -> Tensor:
        """[B] projected mass of the smooth lens within 2θ_E, in M☉."""
        area = math.pi * (2 * self.lens.einstein_radius) ** 2
        convergence = power_law.mean_convergence(2, self.lens.slope, self.lens.axis_ratio)
        return area * convergence * self.geometry.critical_density

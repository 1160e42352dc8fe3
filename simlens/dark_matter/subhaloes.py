"""Drawing the subhaloes of a lens: a few for training, or a whole population."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Annotated, Any, Literal, Self

import numpy as np
import torch
from pydantic import Field

from simlens.dark_matter import concentration
from simlens.dark_matter.mass_function import LOG_MASS_RANGE, MassFunction, Shape
from simlens.lensing.scene import MAX_SUBHALOES, Scene, Subhaloes
from simlens.profiles.haloes import NFW, HaloProfile, PseudoJaffe, TruncatedNFW
from simlens.profiles.self_interacting import Cored
from simlens.runtime.devices import map_chunks
from simlens.runtime.errors import InputError
from simlens.runtime.settings import NonNegative, Positive, Range, settings
from simlens.runtime.user_parts import UserPart, fingerprint_of, user_part


def _profile_fingerprint(profile: HaloProfile) -> str:
    # An even count steps over x = 1, where textbook formulae often divide zero by zero.
    masses = profile.projected_mass(torch.logspace(-3, 3, 60, dtype=torch.float64))
    return fingerprint_of([*masses, profile.radius_per_scale, *profile.mass_definition.encode("ascii")])


Profile = Annotated[
    Literal["nfw", "truncated_nfw", "pseudo_jaffe", "cored"] | HaloProfile,
    user_part(
        ("nfw", "truncated_nfw", "pseudo_jaffe", "cored"),
        "an object with projected_mass(x), radius_per_scale and mass_definition",
        _profile_fingerprint,
    ),
]


@settings
class HaloSettings:
    """What haloes are like. A value left at None is the dark-matter model's."""

    profile: Profile = "nfw"
    """Of subhaloes: `nfw`, `truncated_nfw`, `pseudo_jaffe`, `cored`, or a `HaloProfile` of your own."""
    truncation: Positive = 5.0
    """For `truncated_nfw`, in scale radii."""
    relation: concentration.Relation = "oriordan2023"
    """`oriordan2023`, `moline2023`, or a `ConcentrationRelation` of your own."""
    mass_function: Shape = "lovell2020"
    """`lovell2020`, or a `MassFunctionShape` of your own."""
    concentration_factor: Annotated[float, Field(ge=0.1, le=30)] = 1.0
    """Divides every radius at fixed mass. Above 1 it mimics the core collapse of self-interacting models."""
    scatter: Annotated[float, Field(ge=0, le=1)] | None = None
    """Log-normal, in dex of a subhalo's radius and of a field halo's concentration."""
    warm_concentrations: bool | None = None
    """Make haloes near or below the half-mode mass wider than cold ones."""
    compensate: bool = False
    """Add a negative sheet that cancels a population's expected mass within 2θ_E."""
    light: bool | None = None
    """Whether haloes hold galaxies."""
    planes: tuple[Annotated[int, Field(ge=1, le=50)], Annotated[int, Field(ge=1, le=50)]] = (2, 3)
    """Of field haloes, in front of the lens and behind it."""

    @property
    def shape(self) -> HaloProfile:
        """The profile, as an object."""
        if not isinstance(self.profile, str):
            return self.profile
        if self.profile == "truncated_nfw":
            return TruncatedNFW(self.truncation)
        shapes: dict[str, HaloProfile] = {"nfw": NFW(), "pseudo_jaffe": PseudoJaffe(), "cored": Cored()}
        return shapes[self.profile]

    def with_parts_of(self, given: "HaloSettings") -> Self:
        """These settings, read from a file that only names the user's own parts, with those that `given` holds."""
        parts = {key: part for key, part in vars(given).items() if isinstance(part, UserPart) and part.part is not None}
        same: dict[str, Any] = {key: part for key, part in parts.items() if part == getattr(self, key)}
        return replace(self, **same)


@settings
class TrainingHaloes:
    """O'Riordan's training draws: half the images have none, and the rest a few of any concentration."""

    share: Annotated[float, Field(ge=0, le=1)] = 0.5
    """Of images with subhaloes."""
    count: Range[Annotated[int, Field(ge=1, le=1000)]] = (1, 4)
    v_max: Range[Positive] = (10, 158)
    """km/s, log-uniform."""
    r_max: Range[Positive] = (1, 28)
    """kpc, log-uniform."""
    distance: Range[NonNegative] = (0, 2)
    """From the lens, in Einstein radii, uniform in area."""


@dataclass(frozen=True)
class Host:
    """The numbers about a lens that its subhaloes depend on. For many lenses at once, each field is an array."""

    x: float
    y: float
    einstein_radius: float
    mass: float
    """M☉ within 2θ_E."""
    kpc_per_arcsec: float
    critical_density: float
    hubble_constant: float

    @classmethod
    def of(cls, scene: Scene, hubble_constant: float) -> Self:
        """All the lenses of `scene`, as arrays."""
        lens, geometry = scene.lens, scene.geometry
        columns = (
            lens.x,
            lens.y,
            lens.einstein_radius,
            scene.host_mass,
            geometry.kpc_per_arcsec,
            geometry.critical_density,
        )
        return cls._of_table(torch.stack(columns).detach().cpu().numpy(), hubble_constant)

    @classmethod
    def all_of(cls, scene: Scene, hubble_constant: float) -> list[Self]:
        """One for each lens of `scene`."""
        return [cls._of_table(row, hubble_constant) for row in cls.of(scene, hubble_constant)._table.T.tolist()]

    @classmethod
    def join(cls, hosts: Sequence[Self]) -> Self:
        """Single lenses as arrays."""
        return cls._of_table(np.column_stack([host._table for host in hosts]), hosts[0].hubble_constant)

    def take(self, rows: np.ndarray) -> Self:
        """Of arrays, the lenses at `rows`."""
        return self._of_table(self._table.take(rows, 1), self.hubble_constant)

    @classmethod
    def _of_table(cls, table: Any, hubble_constant: float) -> Self:
        return cls(*table, hubble_constant=hubble_constant)  # type: ignore[misc]

    @cached_property
    def _table(self) -> np.ndarray:
        return np.array([self.x, self.y, self.einstein_radius, self.mass, self.kpc_per_arcsec, self.critical_density])

    def positions(self, area: np.ndarray, turns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """x and y at radii that enclose `area` times the area of the Einstein ring."""
        radius, angle = self.einstein_radius * np.sqrt(area), (2 * np.pi * turns).astype(np.float32)
        return self.x + radius * np.cos(angle), self.y + radius * np.sin(angle)


def radii(
    mass: np.ndarray,
    host: Host,
    haloes: HaloSettings,
    log_m_hm: float | None = None,
    random: np.random.Generator | None = None,
) -> np.ndarray:
    """Radii in kpc of haloes of `mass`. Without `random` they are the median ones."""
    if haloes.profile == "pseudo_jaffe" and not callable(haloes.relation):
        # The tidal radius on the Einstein ring, r_t² = κ_0,sub θ_E, with M = π Σ_crit r_t κ_0,sub.
        radius = np.cbrt(mass * host.einstein_radius / (math.pi * host.critical_density)) * host.kpc_per_arcsec
    else:
        radius = concentration.r_max(mass, haloes.relation, host.hubble_constant)
    if haloes.warm_concentrations and log_m_hm is not None:
        radius = radius * concentration.warm_inflation(mass, log_m_hm)
    if haloes.scatter and random is not None:
        radius = radius * 10 ** random.normal(0, haloes.scatter, len(mass))
    return radius / haloes.concentration_factor


def draw_training(
    randoms: Sequence[np.random.Generator], hosts: Host, haloes: HaloSettings, draws: TrainingHaloes
) -> Subhaloes:
    """A few haloes or none for each of `hosts`, each from its own generator."""
    counts = np.array(
        [one.integers(*draws.count, endpoint=True) if one.random() < draws.share else 0 for one in randoms]
    )
    uniforms = _uniforms(randoms, counts, 4)
    limits = np.array([np.log(draws.v_max), np.log(draws.r_max), np.square(draws.distance), (0, 1)])

    def made(images: slice, span: slice) -> list[np.ndarray]:
        log_v_max, log_r_max, area, turns = limits[:, :1] + np.diff(limits) * uniforms[:, span]
        r_max, host = np.exp(log_r_max), _of_each_halo(hosts, counts, images)
        mass = concentration.m_max(np.exp(log_v_max), r_max)
        return [mass, r_max / haloes.concentration_factor, *host.positions(area, turns)]

    return Subhaloes.ragged(counts, made, haloes.shape)


def some_collapsed(
    subhaloes: Subhaloes, randoms: Sequence[np.random.Generator], fraction: np.ndarray, density_of_universe: np.ndarray
) -> Subhaloes:
    """Each halo collapses with the chance `fraction` [B] of its image."""
    mass, collapsed = subhaloes.mass.numpy(), np.zeros(subhaloes.mass.shape, bool)
    for row, random, count, chance in zip(collapsed, randoms, subhaloes.count.tolist(), fraction, strict=True):
        row[:count] = random.random(count) < chance
    shape = concentration.m200_and_concentration(
        mass.clip(min=1), subhaloes.radius.numpy(), density_of_universe[:, None]
    )
    return replace(subhaloes, concentration=torch.from_numpy(shape[1]), collapsed=torch.from_numpy(collapsed))


def draw_populations(
    randoms: Sequence[np.random.Generator], hosts: Host, haloes: HaloSettings, mass_function: MassFunction
) -> Subhaloes:
    """A Poisson population for each of `hosts`, each from its own generator: uniform within 2θ_E, heaviest first."""
    per_mass = float(mass_function.above())
    expected = np.multiply(hosts.mass, per_mass)
    if expected.max() > 0.99 * MAX_SUBHALOES:
        raise InputError(f"A lens would hold over {MAX_SUBHALOES:,} subhaloes: lower f_sub, or set log_m_cutoff.")
    counts = np.array([random.poisson(mean) for random, mean in zip(randoms, expected.tolist(), strict=True)])
    uniforms = _uniforms(randoms, counts, 3)
    if haloes.scatter:
        dex = np.concatenate([one.normal(0, haloes.scatter, count) for one, count in zip(randoms, counts, strict=True)])

    def made(images: slice, span: slice) -> list[np.ndarray]:
        (rank, area, turns), host = uniforms[:, span], _of_each_halo(hosts, counts, images)
        filled = np.arange(counts[images].max()) < counts[images, None]
        ranks = np.full(filled.shape, np.inf)
        ranks[filled] = rank
        ranks.sort()
        mass = np.exp(math.log(10) * mass_function.log_mass_at(ranks[filled] * per_mass))
        radius = radii(mass, host, haloes, mass_function.log_m_hm)
        return [mass, radius * 10 ** dex[span] if haloes.scatter else radius, *host.positions(4 * area, turns)]

    return Subhaloes.ragged(counts, made, haloes.shape)


def draw_population(
    random: np.random.Generator, host: Host, haloes: HaloSettings, mass_function: MassFunction
) -> np.ndarray:
    """[4, n] mass, radius, x and y of one lens's population."""
    drawn = draw_populations([random], Host.join([host]), haloes, mass_function)
    return np.concatenate([column.numpy() for column in (drawn.mass, drawn.radius, drawn.x, drawn.y)])


def _uniforms(randoms: Sequence[np.random.Generator], counts: np.ndarray, each: int) -> np.ndarray:
    """[each, Σ counts], where every generator gives its [each, count] block."""
    stops = counts.cumsum().tolist()
    uniforms = np.empty((each, stops[-1]))
    rows = list(uniforms)
    for random, start, stop in zip(randoms, [0, *stops], stops, strict=False):
        for row in rows:
            random.random(out=row[start:stop])
    return uniforms


def _of_each_halo(hosts: Host, counts: np.ndarray, images: slice) -> Host:
    return hosts.take(np.arange(images.start, images.stop).repeat(counts[images]))


def mean_population(host: Host, haloes: HaloSettings, mass_function: MassFunction) -> np.ndarray:
    """[4, n] haloes that add up to a population's mean convergence, with no clumps.

    The mean is a uniform disc blurred by the haloes' profiles. Here equal, tiny shares of the mass sit on an
    even spiral lattice, each as wide as the haloes that it stands for.
    """
    index = np.arange(2**14) + 0.5
    log_mass, mass_share = _mass_bins(mass_function)
    mass = host.mass * mass_share
    share = (mass.cumsum() - mass / 2) / (mass.sum() or 1)
    stands_for = 10 ** np.interp(index * math.sqrt(2) % 1, share, log_mass)
    position = host.positions(4 * index / len(index), index * (math.sqrt(5) - 1) / 2 % 1)
    radius = radii(stands_for, host, haloes, mass_function.log_m_hm)
    return np.stack([np.full(len(index), mass.sum() / len(index)), radius, *position])


def assemble(
    rows: Sequence[np.ndarray],
    hosts: Sequence[Host],
    haloes: HaloSettings,
    mass_function: MassFunction | None = None,
) -> Subhaloes:
    """One batch from each image's draws, with the compensating sheet if they are from a `mass_function`."""
    subhaloes = Subhaloes.padded(rows, haloes.shape)
    return subhaloes if mass_function is None else with_sheet(subhaloes, Host.join(hosts), haloes, mass_function)


def with_sheet(subhaloes: Subhaloes, hosts: Host, haloes: HaloSettings, mass_function: MassFunction) -> Subhaloes:
    """Populations with the sheet that cancels their expected mass within 2θ_E, if `haloes.compensate` asks for it."""
    if not haloes.compensate:
        return subhaloes
    (log_mass, mass_share), shape = _mass_bins(mass_function), haloes.shape
    # From a random point in a random direction, the disc's edge is 2 sin t radii away with density ∝ cos² t.
    turn = (np.arange(64) + 0.5) * np.pi / 128

    def mean_density(rows: np.ndarray) -> np.ndarray:
        host = hosts.take(rows[:, None])
        disc = 2 * host.einstein_radius
        scale = radii(10**log_mass, host, haloes, mass_function.log_m_hm) / shape.radius_per_scale / host.kpc_per_arcsec
        inside = shape.projected_mass(torch.from_numpy((2 * disc / scale)[..., None] * np.sin(turn))).numpy()
        return (host.mass * mass_share * np.average(inside, 2, np.cos(turn) ** 2) / (math.pi * disc**2)).sum(1)

    lenses = np.array_split(np.arange(len(subhaloes)), math.ceil(len(subhaloes) / 8))
    density = np.concatenate(map_chunks(mean_density, lenses, torch.device("cpu")))
    return replace(subhaloes, sheet=torch.from_numpy(-density))


def _mass_bins(mass_function: MassFunction) -> tuple[np.ndarray, np.ndarray]:
    """Bins of log mass, and the share of the host's mass that is expected in the haloes of each."""
    edges = np.linspace(mass_function.lowest, LOG_MASS_RANGE[1], 101)
    middle = (edges[1:] + edges[:-1]) / 2
    return middle, mass_function.per_dex(middle) * np.diff(edges) * 10**middle

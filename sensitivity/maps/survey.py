"""The sensitivity maps of a set of lenses: how they are asked for, and the result."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

import numpy as np
from pydantic import Field

from detector.choice import chosen
from detector.detections import Detector
from sensitivity.maps.adaptive import MapSearch, measure_maps
from sensitivity.maps.file import read_maps, save_maps
from sensitivity.maps.labels import MeasuredMap, labelled, map_grid
from sensitivity.maps.ladder import measure_ladder
from sensitivity.maps.layered import LayeredSearch
from sensitivity.maps.map import SensitivityMap, plot_maps, reach
from sensitivity.samples.fitted import NoUsableLens
from sensitivity.samples.sample import LensSample
from sensitivity.samples.selection import Sampled, as_sample
from simlens.dark_matter.mass_function import MassFunction, describe_shape
from simlens.dark_matter.model import DarkMatter, ModelName
from simlens.dark_matter.subhaloes import HaloSettings
from simlens.runtime.devices import batch_size
from simlens.runtime.errors import InputError
from simlens.runtime.records import flattened, rebuilt
from simlens.runtime.results import Figure, Result
from simlens.runtime.settings import parse, settings
from simlens.runtime.shards import IN_MEMORY, Arrays, Shards

if TYPE_CHECKING:
    from astropy.table import Table

SHOWN = 12
"""Lenses that a figure has room for."""
_COLD = MassFunction()


@settings
class MapSettings:
    """How maps are measured."""

    calls: Annotated[int, Field(ge=10, le=10_000)] = 600
    """Of the detector, per map, at most."""
    mapping: Literal["fast", "ladder"] = "fast"
    """`ladder` is the paper's: 21 masses at every pixel."""


@dataclass(frozen=True, repr=False)
class SensitivityMaps(Result, Sequence[SensitivityMap]):
    """A `SensitivityMap` for each lens. It can be indexed and looped over."""

    maps: Sequence[SensitivityMap]
    left_out: Mapping[str, str] = field(default_factory=dict)
    """Why each other lens has no map."""

    def __len__(self) -> int:
        return len(self.maps)

    def __getitem__(self, index: Any) -> Any:
        return replace(self, maps=self.maps[index]) if isinstance(index, slice) else self.maps[index]

    def reach(self, log_mass: float) -> float:
        """The share of the area within two Einstein radii where a subhalo of 10^`log_mass` M☉ would be detected."""
        return float(reach(self.maps, np.array([log_mass]))[0])

    def expected(self, mass_function: MassFunction = _COLD) -> np.ndarray:
        """μ_sub, the detectable haloes that each lens expects on all planes; by default in CDM at f_sub = 0.01."""
        return np.array([one.expected(mass_function) for one in self.maps])

    def __str__(self) -> str:
        return (
            f"A subhalo of 1e10 M☉ is detectable over {self.reach(10):.1%} of the area of {len(self):,} "
            f"map{'s' * (len(self) != 1)}. "
            f"In all, {self.expected().sum():.2g} detectable haloes are expected in CDM at f_sub = 0.01 "
            f"(dark_matter={self.maps[0].dark_matter})."
        )

    def table(self) -> "Table":
        from astropy.table import Table

        columns = {
            "name": [one.name for one in self.maps],
            "band": [one.header.get("BAND", "") for one in self.maps],
            "einstein_radius": [one.einstein_radius for one in self.maps],
            **{f"reach_1e{mass}": [one.reach(mass) for one in self.maps] for mass in (9, 10, 11)},
            "mu_sub": self.expected(),
        }
        return Table(columns, units={"einstein_radius": "arcsec"})

    def plot(self, most: int = SHOWN) -> Figure:
        """The first `most` maps. Grey is where not even 1e11 M☉ is detectable."""
        return plot_maps(self.maps[:most])

    def save(self, path: str | Path) -> None:
        """Write `sensitivity.fits`."""
        save_maps(path, self.maps)

    @classmethod
    def load(cls, path: str | Path) -> Self:
        return cls(list(read_maps(path)))

    def summary(self, cold: MassFunction) -> dict[str, Any]:
        """What `summary.json` says: the reach, and each lens's μ_sub and chance of a detection under `cold`."""
        lenses = [
            {
                "name": one.name,
                "band": one.header.get("BAND", ""),
                "mu_sub": mu,
                "mu_sub_error": mu * one.header.get("MUERROR", 0),
                "mu_field": one.expected(replace(cold, f_sub=0)),
                "p_det": float(-np.expm1(-mu)),
                "false_positive_rate": one.header.get("FPRATE", 0),
            }
            for one, mu in zip(self.maps, self.expected(cold).tolist(), strict=True)
        ]
        return {
            "dark_matter": self.maps[0].dark_matter,
            "mass_function": describe_shape(cold.shape),
            "f_sub": cold.f_sub,
            "images": sorted({one.header.get("IMAGES", "unstated") for one in self.maps}),
            "reach": {f"1e{mass}": self.reach(mass) for mass in (9, 10, 11)},
            "lenses": lenses,
            "without_map": sorted(self.left_out),
            "why_without_map": dict(self.left_out),
        }


def map_sensitivity(
    lenses: Sampled,
    detector: Any = None,
    *,
    dark_matter: DarkMatter | ModelName | None = None,
    haloes: HaloSettings | Mapping[str, Any] | None = None,
    shards: Shards = IN_MEMORY,
    **keys: Any,
) -> SensitivityMaps:
    """Find the lightest subhalo that `detector` would detect half the time, at each place about each lens.

    `lenses` are mocks, a catalogue, or the result of `gravitational_imaging`. Of a lens with several bands, the most
    sensitive one is kept. `detector` is as in `find_subhaloes`. `dark_matter` says which haloes exist, and by
    default is what the mocks were drawn with, or `standard` for real lenses. `haloes` changes some of its settings.
    Further keywords are `calls` and `mapping`: see `MapSettings`.

    A detector that takes no injections, such as gravitational imaging, maps subhaloes alone, under `paper`.
    """
    config, sample = parse(MapSettings, keys), as_sample(lenses, dark_matter, haloes)
    judge = chosen(detector, sample.kind)
    if not judge.takes_injections:
        if dark_matter is not None and sample.dark_matter.has_planes:
            raise InputError(f"model={judge.name} maps subhaloes alone, so it takes only dark_matter=paper.")
        sample = replace(sample, dark_matter=sample.dark_matter.changed("paper"))
    sample = sample.ready_for(judge)
    best, left_out = dict[str, SensitivityMap](), dict(sample.left_out)
    for lens, measured in enumerate(_measured(sample, judge, config, shards)):
        if measured.searched is not None and not measured.searched.any():
            left_out[sample.lenses[lens].name] = "it could not be modelled"
            continue
        one = labelled(sample, lens, judge, measured)
        best[one.name] = max(best.get(one.name, one), one, key=lambda band: band.expected(_COLD))
    if not best:
        raise NoUsableLens(left_out)
    return SensitivityMaps(list(best.values()), {name: why for name, why in left_out.items() if name not in best})


def _measured(sample: LensSample, detector: Detector, config: MapSettings, shards: Shards) -> list[MeasuredMap]:
    if not detector.takes_injections or config.mapping != "ladder":
        return _searched(sample, detector, config.calls, shards)
    ladders = [measure_ladder(shards, sample, lens, detector) for lens in range(len(sample))]
    if not sample.dark_matter.has_planes:
        return ladders
    pairs = zip(_searched(sample, detector, config.calls, shards), ladders, strict=True)
    return [replace(layered, log_mass=one.log_mass, calls=layered.calls + one.calls) for layered, one in pairs]


def _searched(sample: LensSample, detector: Detector, calls: int, shards: Shards) -> list[MeasuredMap]:
    def shard(lenses: range) -> Arrays:
        if detector.takes_injections:
            search = LayeredSearch if sample.dark_matter.has_planes else MapSearch
            measured = measure_maps([search(sample, lens, detector, calls) for lens in lenses], detector)
        else:
            measured = _from_limits(sample, lenses, detector)
        maps = zip(lenses, measured, strict=True)
        return {key: values for lens, one in maps for key, values in flattened(one, f"{lens}.").items()}

    size = batch_size(sample.device, 1, 32) if detector.takes_injections else 1
    return [
        rebuilt(MeasuredMap, arrays, f"{lens}.")
        for first, arrays in zip(
            range(0, len(sample), size), shards.stream("maps", len(sample), size, shard), strict=True
        )
        for lens in range(first, min(first + size, len(sample)))
    ]


def _from_limits(sample: LensSample, lenses: Sequence[int], detector: Detector) -> list[MeasuredMap]:
    maps = []
    for lens in lenses:
        x, y, inside = map_grid(sample.host(lens), sample.pixel_scale(lens))
        log_mass = sample.limits(lens, detector, x, y)
        searched = inside & ~np.isnan(log_mass)
        maps.append(MeasuredMap(np.where(searched, log_mass, np.where(inside, np.inf, np.nan)), searched=searched))
    return maps

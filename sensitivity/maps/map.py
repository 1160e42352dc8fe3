"""Sensitivity maps, and the counts of detectable subhaloes that follow from them."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from sensitivity.maps.layers import LayerCounts, MapLayers
from simlens.dark_matter.mass_function import LOG_MASS_RANGE, MassFunction
from simlens.dark_matter.model import check_same_model
from simlens.runtime.errors import InputError

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.image import AxesImage

    from simlens.runtime.results import Figure

_NODES = np.linspace(*LOG_MASS_RANGE, 501)


@dataclass(frozen=True)
class SensitivityMap:
    """The lightest detectable subhalo at each place about one lens, which is at the middle of the array."""

    name: str
    log_mass: np.ndarray
    """log10 M☉; +inf where nothing is detectable, and NaN outside 2θ_E."""
    pixel_scale: float
    einstein_radius: float
    host_mass: float
    """M☉ within 2θ_E."""
    header: Mapping[str, Any] = field(default_factory=dict)
    """Further FITS keywords: see docs/formats.md."""
    wcs: Mapping[str, Any] = field(default_factory=dict)
    """The FITS keywords that place it on the sky, for `astropy.wcs.WCS`."""
    layers: MapLayers | None = None
    """The same for other redshifts and concentrations, if the dark-matter model has those. `log_mass` is then for
    subhaloes of the median concentration."""

    @property
    def dark_matter(self) -> str:
        """The label of the model that it counts. A map that states none is of subhaloes alone, as in `paper`."""
        return str(self.header.get("DARKMAT", "paper"))

    @property
    def pixel_mass(self) -> float:
        """The host mass that one pixel's subhaloes are in proportion to: Eq. 2's M_2θE A / 4πθ_E²."""
        return self.host_mass * self.pixel_scale**2 / (4 * math.pi * self.einstein_radius**2)

    def expected(self, mass_function: MassFunction) -> float:
        """μ_sub, the expected number of detectable haloes, with any along the line of sight."""
        if self.layers is not None:
            return float(self.counts.above(mass_function, np.zeros(1)).sum())
        return self.pixel_mass * float(mass_function.above(self.log_mass[np.isfinite(self.log_mass)]).sum())

    @cached_property
    def counts(self) -> LayerCounts:
        assert self.layers is not None
        return LayerCounts.of(self.layers, self.host_mass)

    def reach(self, log_mass: float) -> float:
        """The share of the pixels within 2θ_E where `log_mass` is detectable."""
        return float(np.mean(self.log_mass[~np.isnan(self.log_mass)] <= log_mass))

    def draw(self, axes: "Axes") -> "AxesImage":
        """Grey where nothing is detectable."""
        from matplotlib import colormaps

        x, y = self.header.get("XCENTRE", 0), self.header.get("YCENTRE", 0)
        up, across = np.array(self.log_mass.shape) * self.pixel_scale / 2
        extent = x - across, x + across, y - up, y + up
        colours = colormaps["viridis_r"].with_extremes(over="0.85")
        return axes.imshow(
            self.log_mass.clip(max=12),
            colours,
            vmin=8,
            vmax=11,
            origin="lower",
            extent=extent,
            interpolation="nearest",
        )


@dataclass(frozen=True)
class Exposure:
    """All that the expected counts need of many maps, at 4 kB a lens."""

    names: list[str]
    host_mass: np.ndarray
    mass_by_threshold: np.ndarray
    """[lenses, thresholds]: host mass behind pixels of each sensitivity."""
    headers: list[Mapping[str, Any]]
    layers: LayerCounts | None = None
    """Where the maps have layers, the counts come from these instead."""

    @classmethod
    def of(cls, maps: Iterable[SensitivityMap]) -> Self:
        names, masses, rows, headers, layers = [], [], [], [], []
        for one in maps:
            place = np.interp(one.log_mass[one.log_mass < _NODES[-1]], _NODES, np.arange(len(_NODES)))
            node = place.astype(int).clip(max=len(_NODES) - 2)
            shares = np.bincount(node, 1 + node - place, len(_NODES)) + np.bincount(node + 1, place - node, len(_NODES))
            names.append(one.name)
            masses.append(one.host_mass)
            rows.append(one.pixel_mass * shares)
            headers.append(one.header)
            layers += [] if one.layers is None else [one.counts]
        check_same_model((header.get("DARKMAT") for header in headers), "The maps")
        if 0 < len(layers) < len(names):
            raise InputError("Some of the maps count field haloes and some do not. Make them with one dark_matter=.")
        return cls(names, np.array(masses), np.array(rows), headers, LayerCounts.join(layers) if layers else None)

    @property
    def dark_matter(self) -> str:
        """The label of the model that the maps count."""
        return next((str(header["DARKMAT"]) for header in self.headers if "DARKMAT" in header), "paper")

    def select(self, lenses: Sequence[int] | np.ndarray) -> Self:
        """These lenses, repeats allowed."""
        names, headers = [self.names[i] for i in lenses], [self.headers[i] for i in lenses]
        layers = self.layers and self.layers.select(lenses)
        return type(self)(names, self.host_mass[lenses], self.mass_by_threshold[lenses], headers, layers)

    def expected(self, mass_functions: Sequence[MassFunction]) -> np.ndarray:
        """μ_sub, [mass functions, lenses]."""
        return self.above(mass_functions, np.zeros(1))[..., 0].sum(0)

    def above(self, mass_functions: Sequence[MassFunction], margins: np.ndarray) -> np.ndarray:
        """[2, mass functions, lenses, margins]: haloes more than each margin, in dex, above the map where they lie.

        First come the subhaloes, and then the field haloes, which do not depend on f_sub.
        """
        if self.layers is not None:
            return np.stack([self.layers.above(one, margins) for one in mass_functions], 1)
        counts = np.stack([one.above(_NODES[:, None] + margins) for one in mass_functions])
        subhaloes = np.tensordot(self.mass_by_threshold, counts, (1, 1)).swapaxes(0, 1)
        return np.stack([subhaloes, np.zeros_like(subhaloes)])

    def column(self, keyword: str) -> np.ndarray:
        """A numerical keyword for each lens; 0 where it is absent."""
        return np.array([header.get(keyword, 0.0) for header in self.headers], float)


def reach(maps: Sequence[SensitivityMap], log_mass: np.ndarray) -> np.ndarray:
    """The share of all the maps' area where each of `log_mass` is detectable: O'Riordan's Table 1 and Fig. 2."""
    values = [np.sort(one.log_mass[~np.isnan(one.log_mass)]) for one in maps]
    areas = np.array([one.pixel_scale**2 for one in maps])
    return areas @ [one.searchsorted(log_mass, "right") for one in values] / (areas @ [len(one) for one in values])


def plot_maps(maps: Sequence[SensitivityMap], columns: int = 4) -> "Figure":
    """A panel for each map."""
    from simlens.observing.figures import panels

    figure, grid = panels([f"{one.name} {one.header.get('BAND', '')}" for one in maps], columns, margin=1.2)
    image, *_ = [one.draw(axes) for one, axes in zip(maps, grid, strict=True)]
    figure.colorbar(
        image, ax=figure.axes, extend="max", label="Lightest detectable\nlog$_{10}$ M/M$_\\odot$", shrink=0.9
    )
    return figure

"""Sensitivity maps, and the counts of detectable subhaloes that follow from them."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from simlens.dark_matter.mass_function import LOG_MASS_RANGE, MassFunction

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

    @property
    def pixel_mass(self) -> float:
        """The host mass that one pixel's subhaloes are in proportion to: Eq. 2's M_2θE A / 4πθ_E²."""
        return self.host_mass * self.pixel_scale**2 / (4 * math.pi * self.einstein_radius**2)

    def expected(self, mass_function: MassFunction) -> float:
        """μ_sub, the expected number of detectable subhaloes."""
        return self.pixel_mass * float(mass_function.above(self.log_mass[np.isfinite(self.log_mass)]).sum())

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

    @classmethod
    def of(cls, maps: Iterable[SensitivityMap]) -> Self:
        names, masses, rows, headers = [], [], [], []
        for one in maps:
            place = np.interp(one.log_mass[one.log_mass < _NODES[-1]], _NODES, np.arange(len(_NODES)))
            node = place.astype(int).clip(max=len(_NODES) - 2)
            shares = np.bincount(node, 1 + node - place, len(_NODES)) + np.bincount(node + 1, place - node, len(_NODES))
            names.append(one.name)
            masses.append(one.host_mass)
            rows.append(one.pixel_mass * shares)
            headers.append(one.header)
        return cls(names, np.array(masses), np.array(rows), headers)

    def select(self, lenses: Sequence[int] | np.ndarray) -> Self:
        """These lenses, repeats allowed."""
        names, headers = [self.names[i] for i in lenses], [self.headers[i] for i in lenses]
        return type(self)(names, self.host_mass[lenses], self.mass_by_threshold[lenses], headers)

    def expected(self, mass_functions: Sequence[MassFunction]) -> np.ndarray:
        """μ_sub, [mass functions, lenses]."""
        return self.above(mass_functions, np.zeros(1))[..., 0]

    def above(self, mass_functions: Sequence[MassFunction], margins: np.ndarray) -> np.ndarray:
        """[mass functions, lenses, margins]: haloes more than each margin, in dex, above the map where they lie."""
        counts = np.stack([one.above(_NODES[:, None] + margins) for one in mass_functions])
        return np.tensordot(self.mass_by_threshold, counts, (1, 1)).swapaxes(0, 1)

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

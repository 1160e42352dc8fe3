"""Sensitivity maps, their FITS file, and the counts of detectable subhaloes that follow from them."""

import math
import string
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self
from urllib.parse import quote, unquote

import numpy as np
from astropy.io import fits

from simlens.dark_matter.mass_function import LOG_MASS_RANGE, MassFunction
from simlens.runtime.errors import InputError
from simlens.runtime.fits_images import open_fits
from simlens.runtime.storage import atomic, check_format

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.image import AxesImage

    from simlens.runtime.results import Figure

KIND, FORMAT_VERSION = "simlens sensitivity file", 1
_NODES = np.linspace(*LOG_MASS_RANGE, 501)
_OPTIONAL = {
    "ZLENS": "",
    "ZSOURCE": "",
    "XCENTRE": "[arcsec] of map and lens, in the image",
    "YCENTRE": "[arcsec] of map and lens, in the image",
    "MASSDEF": "",
    "CONCREL": "",
    "COSMO": "",
    "DETECTOR": "fingerprint",
    "FPRATE": "false-positive rate",
    "MUERROR": "relative error of the CDM count",
    "CALLS": "detector calls spent",
    "AREA": "[arcsec2] of the searched region",
    "MASSDARK": "[Msun] of dark matter in that region",
}
_COMMENTS = {"PIXSCALE": "[arcsec]", "THETA_E": "[arcsec]", "MASS2TE": "[Msun] within 2 THETA_E", **_OPTIONAL}
_READ = {"EXTNAME", "FORMATV", *_COMMENTS}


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


def save_maps(path: str | Path, maps: Iterable[SensitivityMap]) -> None:
    """One image extension per lens."""
    hdus = fits.HDUList(fits.PrimaryHDU(header=fits.Header({"FORMAT": KIND, "FORMATV": FORMAT_VERSION})))
    for one in maps:
        hdu = fits.ImageHDU(one.log_mass.astype(np.float32))
        required = {"PIXSCALE": one.pixel_scale, "THETA_E": one.einstein_radius, "MASS2TE": one.host_mass}
        for keyword, value in {
            "EXTNAME": _to_header(one.name),
            "FORMATV": FORMAT_VERSION,
            **required,
            **one.header,
        }.items():
            hdu.header[keyword] = value, _COMMENTS.get(keyword, "")
        hdus.append(hdu)
    with atomic(path) as scratch:
        hdus.writeto(scratch)


def _to_header(name: str) -> str:
    """FITS headers hold only printable ASCII, so anything else is percent-encoded."""
    return quote(name, safe=string.punctuation.replace("%", "") + " ")


def read_maps(path: str | Path) -> Iterator[SensitivityMap]:
    """The maps of a file, ours or another code's, one at a time."""
    found = False
    with open_fits(Path(path)) as hdus:
        for hdu in hdus:
            if not hdu.is_image or not hdu.shape:
                continue
            log_mass, unnamed, where, found = np.array(hdu.data, float), hdu.name, f"{path}[{hdu.name}]", True
            header = {card.keyword: card.value for card in hdu.header.cards if card.keyword in _READ}
            # astropy keeps every extension that it has read, which 100,000 maps cannot afford.
            del hdu.data
            hdu.header.clear()
            check_format(path, KIND, FORMAT_VERSION, KIND, header.get("FORMATV", FORMAT_VERSION))
            scale, radius, mass = (header.get(keyword, 0) for keyword in ("PIXSCALE", "THETA_E", "MASS2TE"))
            if not all(isinstance(value, int | float) and value > 0 for value in (scale, radius, mass)):
                raise InputError(f"{where} needs positive numbers in the headers PIXSCALE, THETA_E and MASS2TE.")
            if log_mass.ndim != 2 or ((log_mass <= 0) | (np.isfinite(log_mass) & (log_mass > 20))).any():
                raise InputError(
                    f"{where} must be an image of log10 solar masses, with +inf where nothing is detectable."
                )
            if not isinstance(rate := header.get("FPRATE", 0), int | float) or not 0 <= rate < 1:
                raise InputError(f"{where}: FPRATE must be a rate from 0 to below 1.")
            extra = {keyword: header[keyword] for keyword in _OPTIONAL if keyword in header}
            yield SensitivityMap(unquote(str(header.get("EXTNAME", unnamed))), log_mass, scale, radius, mass, extra)
    if not found:
        raise InputError(f"{path} holds no maps.")


def reach(maps: Sequence[SensitivityMap], log_mass: np.ndarray) -> np.ndarray:
    """The share of all the maps' area where each of `log_mass` is detectable: O'Riordan's Table 1 and Fig. 2."""
    values = [np.sort(one.log_mass[~np.isnan(one.log_mass)]) for one in maps]
    areas = np.array([one.pixel_scale**2 for one in maps])
    return areas @ [one.searchsorted(log_mass, "right") for one in values] / (areas @ [len(one) for one in values])


def plot_maps(maps: Sequence[SensitivityMap], columns: int = 4) -> "Figure":
    """A panel for each map."""
    from simlens.observing.figures import panels

    figure, grid = panels([one.name for one in maps], columns, margin=1.2)
    image, *_ = [one.draw(axes) for one, axes in zip(maps, grid, strict=True)]
    figure.colorbar(
        image, ax=figure.axes, extend="max", label="Lightest detectable log$_{10}$ M/M$_\\odot$", shrink=0.9
    )
    return figure

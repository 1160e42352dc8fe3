"""A telescope and camera: pixels, PSF and noise. Presets are YAML files, and so is a user's own."""

import math
import re
from dataclasses import replace
from functools import cached_property
from importlib import resources
from importlib.resources.abc import Traversable
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
import yaml
from pydantic import AfterValidator, Field
from torch import Tensor

from simlens.lensing.grid import Grid
from simlens.observing.psf import MAX_PSF_SIZE, checked_psf, telescope_psf
from simlens.runtime.errors import InputError
from simlens.runtime.settings import MAX_IMAGE_SIZE, PathText, parse, settings

Side = Annotated[int, Field(ge=8, le=MAX_IMAGE_SIZE)]
_UNDERSAMPLED = 0.25
"""The share of a star's light in its middle pixel above which the pixels undersample the PSF."""


def _within(low: float, high: float, unit: str) -> AfterValidator:
    """Limits that admit any real telescope, and refuse a value in another unit."""

    def check(value: float) -> float:
        if not low <= value <= high:
            raise ValueError(f"{value:g} is not between {low:g} and {high:g} {unit}")
        return value

    return AfterValidator(check)


Wavelength = Annotated[float, _within(0.1, 30, "microns")]


@settings
class Optics:
    """A model PSF: the diffraction pattern of an obscured aperture, blurred by a Gaussian."""

    diameter: Annotated[float, _within(0.05, 100, "metres")]
    """Of the aperture, in metres."""
    obscuration: Annotated[float, Field(ge=0, lt=1)]
    """The diameter of the central obstruction, as a fraction of the aperture's."""
    wavelength: Wavelength
    """Microns. The pattern is averaged over ±15% of it."""
    blur: Annotated[float, _within(0, 5, "arcsec")]
    """The FWHM, in arcsec, of the Gaussian that stands for seeing, jitter, charge diffusion and resampling."""
    size: Annotated[int, Field(ge=1, le=255)] = 21
    """Pixels on a side of the kernel; odd."""


@settings
class Instrument:
    """A telescope and camera, whose images are in e⁻/s per pixel. `load_instrument` reads one from YAML."""

    pixel_scale: Annotated[float, _within(1e-4, 2, "arcsec")]
    """Arcsec."""
    size: Side | tuple[Side, Side]
    """Pixels on a side, or (height, width)."""
    exposure: Annotated[float, _within(0.01, 1e12, "seconds")]
    """Seconds in all."""
    zero_point: Annotated[float, _within(0, 50, "AB magnitudes")]
    """The AB magnitude that gives 1 e⁻/s."""
    sky: Annotated[float, _within(5, 100, "AB magnitudes per arcsec²")] | None
    """AB magnitudes per arcsec²; None for no sky."""
    read_noise: Annotated[float, _within(0, 1e5, "electrons")]
    """e⁻ per pixel, over all reads together."""
    psf: Optics | PathText | tuple[tuple[float, ...], ...]
    """A model; a FITS file, which is centred and binned if need be; or rows of values, which are used as given."""
    wavelength: Wavelength = 0.8
    """Microns; sets the colour correction of the lens galaxy."""
    supersampling: Annotated[int, Field(ge=1, le=8)] = 2
    """Rays per pixel, along each axis."""
    ray_psf: tuple[tuple[float, ...], ...] | None = None
    """The PSF on the rays, as rows of values. By default it is made from `psf` where the pixels undersample that."""

    def __post_init__(self) -> None:
        if self.background_variance == 0:
            raise ValueError("an instrument needs some noise: give it a sky or a read_noise")

    @property
    def grid(self) -> Grid:
        """The pixels of an image."""
        height, width = (self.size, self.size) if isinstance(self.size, int) else self.size
        return Grid(height, width, self.pixel_scale, self.supersampling)

    @cached_property
    def kernel(self) -> Tensor:
        """The PSF, [k, k]."""
        return self._kernel(1) if isinstance(self.psf, Optics | str) else checked_psf(np.array(self.psf), "psf")

    @cached_property
    def ray_kernel(self) -> Tensor | None:
        """The PSF on the rays, if the pixels undersample it: light is then convolved before it is binned."""
        if self.ray_psf is not None:
            return checked_psf(np.array(self.ray_psf), "ray_psf")
        is_undersampled = self.kernel.max() > _UNDERSAMPLED and self.supersampling > 1
        return self._kernel(self.supersampling) if is_undersampled and isinstance(self.psf, Optics | str) else None

    def _kernel(self, fine: int) -> Any:
        """With `fine` cells to a pixel's side, or None if a file does not hold that much detail."""
        if isinstance(optics := self.psf, Optics):
            size = optics.size if fine == 1 else min(optics.size * fine | 1, MAX_PSF_SIZE)
            shape = optics.diameter, optics.obscuration, optics.wavelength, optics.blur
            return checked_psf(telescope_psf(self.pixel_scale / fine, *shape, size), "psf.size")
        from simlens.observing.psf_file import oversampling, resampled_psf  # astropy is slow to import.
        from simlens.runtime.fits_images import read_image

        pixels, header = read_image(Path(name := str(self.psf)))
        factor = oversampling(header, self.pixel_scale, name) or 1
        return resampled_psf(pixels, factor / fine, name) if fine == 1 or factor > 1.5 else None

    @property
    def point_source_noise(self) -> float:
        """The error of a faint star's flux, in e⁻/s."""
        return math.sqrt(self.background_variance / float(self.kernel.square().sum()))

    @property
    def background_variance(self) -> float:
        """Of sky and read noise, in (e⁻/s)² per pixel."""
        sky = 0 if self.sky is None else 10 ** (0.4 * (self.zero_point - self.sky)) * self.pixel_scale**2
        return sky / self.exposure + (self.read_noise / self.exposure) ** 2

    def variance(self, light: Tensor) -> Tensor:
        """Of pixels that receive `light` above the sky."""
        return light.clamp(min=0).div_(self.exposure).add_(self.background_variance)


def load_instrument(name: str | Path = "hst_acs") -> Instrument:
    """Read a preset such as `hst_acs`, or a YAML file with the fields of `Instrument`.

    A PSF file named there is relative to the YAML file. A missing, unknown, repeated or implausible key raises
    an `InputError` that names it.
    """
    presets = _presets()
    file = presets.get(str(name), Path(name))
    if not file.is_file():
        raise InputError(f"instrument={name} is neither a file nor one of {', '.join(sorted(presets))}.")
    try:
        _check_spelling(yaml.compose(file.read_bytes(), yaml.SafeLoader), f"{name}: ")
        values = yaml.safe_load(file.read_bytes())
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{name} is not valid YAML: {' '.join(str(error).split())}") from None
    if not isinstance(values, dict):
        raise InputError(f"{name} must hold lines of the form `key: value`.")
    instrument = parse(Instrument, {str(key): value for key, value in values.items()}, f"{name}: ")
    if isinstance(instrument.psf, str):
        return replace(instrument, psf=str(Path(name).parent / instrument.psf))
    return instrument


def _presets() -> dict[str, Traversable]:
    return {Path(file.name).stem: file for file in (resources.files("simlens.conf") / "instruments").iterdir()}


def _check_spelling(node: yaml.Node | None, origin: str, key: str = "") -> None:
    """Refuse what YAML would read, in silence, as something that the writer did not mean."""
    if isinstance(node, yaml.MappingNode):
        keys = [f"{key}.{name.value}".removeprefix(".") for name, _ in node.value]
        for inner, (_, value) in zip(keys, node.value, strict=True):
            if keys.count(inner) > 1:
                raise InputError(f"{origin}{inner} is given twice. Remove one.")
            _check_spelling(value, origin, inner)
    elif isinstance(node, yaml.SequenceNode):
        for value in node.value:
            _check_spelling(value, origin, key)
    elif isinstance(node, yaml.ScalarNode) and key:
        kind = node.tag.rpartition(":")[2]
        if not node.value:
            raise InputError(f"{origin}{key} has no value.")
        if kind == "bool" or (kind in ("int", "float") and re.search(r"^[+-]?0[\d_]+$|:", node.value)):
            raise InputError(
                f"{origin}{key} is {node.value}, which YAML reads as {yaml.safe_load(node.value)}. "
                "Write a plain number, with no leading zero."
            )


def nearest_preset(instrument: Instrument) -> str:
    """The name of the shipped preset that `instrument` is, or else of Hubble's or Euclid's, by its pixels."""
    for name in _presets():
        if replace(load_instrument(name), size=instrument.size) == instrument:
            return name
    return "euclid_vis" if instrument.pixel_scale > 0.07 else "hst_acs"


def correlated(white: Tensor, correlation: float) -> Tensor:
    """Unit-variance noise [..., H − 2, W − 2] in which adjacent pixels correlate as drizzled ones do."""
    spill = (1 - math.sqrt(1 - 2 * correlation**2)) / (2 * correlation)
    rows = torch.add(white[..., 1:-1, :], white[..., 2:, :] + white[..., :-2, :], alpha=spill)
    return torch.add(rows[..., 1:-1], rows[..., 2:] + rows[..., :-2], alpha=spill) / (1 + 2 * spill**2)

"""A telescope and camera: pixels, PSF and noise. Presets are YAML files, and so is a user's own."""

import math
from dataclasses import replace
from functools import cached_property
from importlib import resources
from pathlib import Path
from typing import Annotated

import numpy as np
import torch
import yaml
from pydantic import Field
from torch import Tensor

from simlens.lensing.grid import Grid
from simlens.observing.psf import checked_psf, telescope_psf
from simlens.runtime.errors import InputError
from simlens.runtime.settings import MAX_IMAGE_SIZE, NonNegative, PathText, Positive, parse, settings

Side = Annotated[int, Field(ge=8, le=MAX_IMAGE_SIZE)]


@settings
class Optics:
    """What `simlens.observing.psf.telescope_psf` needs to model a PSF."""

    diameter: Positive
    obscuration: Annotated[float, Field(ge=0, lt=1)]
    wavelength: Positive
    blur: NonNegative
    size: Annotated[int, Field(ge=1, le=255)] = 21


@settings
class Instrument:
    """Images are in e⁻/s per pixel."""

    pixel_scale: Positive
    """Arcsec."""
    size: Side | tuple[Side, Side]
    """Pixels on a side, or (height, width)."""
    exposure: Positive
    """Seconds in all."""
    zero_point: float
    """The AB magnitude that gives 1 e⁻/s."""
    sky: float | None
    """AB magnitudes per arcsec²; None for no sky."""
    read_noise: NonNegative
    """e⁻ per pixel, over all reads together."""
    psf: Optics | PathText | tuple[tuple[float, ...], ...]
    """A model, a FITS file or rows of values; the last two at the pixel scale."""
    wavelength: Positive = 0.8
    """Microns; sets the colour correction of the lens galaxy."""
    supersampling: Annotated[int, Field(ge=1, le=8)] = 2

    def __post_init__(self) -> None:
        if self.background_variance == 0:
            raise ValueError("an instrument needs some noise: give it a sky or a read_noise")

    @property
    def grid(self) -> Grid:
        height, width = (self.size, self.size) if isinstance(self.size, int) else self.size
        return Grid(height, width, self.pixel_scale, self.supersampling)

    @cached_property
    def kernel(self) -> Tensor:
        """The PSF, [k, k]."""
        if isinstance(self.psf, Optics):
            optics = self.psf
            pattern = telescope_psf(
                self.pixel_scale,
                optics.diameter,
                optics.obscuration,
                optics.wavelength,
                optics.blur,
                optics.size,
            )
            return checked_psf(pattern, "psf.size")
        if not isinstance(self.psf, str):
            return checked_psf(np.array(self.psf), "psf")
        from simlens.runtime.fits_images import read_image

        return checked_psf(read_image(Path(self.psf))[0], self.psf)

    @property
    def background_variance(self) -> float:
        """Of sky and read noise, in (e⁻/s)² per pixel."""
        sky = 0 if self.sky is None else 10 ** (0.4 * (self.zero_point - self.sky)) * self.pixel_scale**2
        return sky / self.exposure + (self.read_noise / self.exposure) ** 2

    def variance(self, light: Tensor) -> Tensor:
        """Of pixels that receive `light` above the sky."""
        return light.clamp(min=0).div_(self.exposure).add_(self.background_variance)


def load_instrument(name: str | Path = "hst_acs") -> Instrument:
    """A preset by name, or a YAML file. A PSF file named there is relative to the YAML file."""
    presets = {Path(file.name).stem: file for file in (resources.files("simlens.conf") / "instruments").iterdir()}
    file = presets.get(str(name), Path(name))
    if not file.is_file():
        raise InputError(f"instrument={name} is neither a file nor one of {', '.join(sorted(presets))}.")
    try:
        values = yaml.safe_load(file.read_bytes())
    except yaml.YAMLError as error:
        raise InputError(f"{name} is not valid YAML: {error}") from None
    if not isinstance(values, dict):
        raise InputError(f"{name} must hold lines of the form `key: value`.")
    instrument = parse(Instrument, {str(key): value for key, value in values.items()}, f"{name}: ")
    if isinstance(instrument.psf, str):
        return replace(instrument, psf=str(Path(name).parent / instrument.psf))
    return instrument


def nearest_preset(instrument: Instrument) -> str:
    """The name of the shipped preset whose pixels are most like those of `instrument`."""
    return "euclid_vis" if instrument.pixel_scale > 0.07 else "hst_acs"


def correlated(white: Tensor, correlation: float) -> Tensor:
    """Unit-variance noise [..., H − 2, W − 2] in which adjacent pixels correlate as drizzled ones do."""
    spill = (1 - math.sqrt(1 - 2 * correlation**2)) / (2 * correlation)
    rows = torch.add(white[..., 1:-1, :], white[..., 2:, :] + white[..., :-2, :], alpha=spill)
    return torch.add(rows[..., 1:-1], rows[..., 2:] + rows[..., :-2], alpha=spill) / (1 + 2 * spill**2)

"""A lens's FITS file, which docs/formats.md describes."""

import json
import math
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from astropy.io import fits

from detector.fit.result import MEASURED, MassFit
from detector.modelling.band import LIGHT, MEASURES, BandModel
from simlens.lens_table.photometry import is_surface_brightness
from simlens.runtime.errors import InputError
from simlens.runtime.fits_images import open_fits
from simlens.runtime.records import flattened, rebuilt
from simlens.runtime.storage import atomic, check_format

if TYPE_CHECKING:
    from detector.modelling.result import LensModel

KIND, FORMAT_VERSION = "simlens lens model", 1
_STORED = {"DATA": "observation.image", "NOISE": "observation.noise", "MASK": "observation.mask"}
_STORED |= {"PSF": "observation.psf"} | {name.upper(): name for name in LIGHT}
"""The field of a band that each image extension holds. MODEL and RESIDUAL follow from these."""
_ON_THE_WINDOW = "data", "noise", "mask", "galaxy", "foreground", "arcs", "model", "residual"
_BAND_COLUMNS = *MEASURES, "galaxy_flux", "zero_point", "noise_correlation"

Cards = dict[str, Any]


def write_model(path: str | Path, model: "LensModel") -> None:
    labels = {"FORMAT": KIND, "FORMATV": FORMAT_VERSION, "OBJECT": _ascii(model.name)}
    labels |= {"STATUS": _ascii(model.status.partition(":")[0])}
    redshifts = {key: z for key, z in (("ZLENS", model.z_lens), ("ZSOURCE", model.z_source)) if math.isfinite(z)}
    units, rest = [fits.PrimaryHDU(header=fits.Header(labels | redshifts))], flattened(model)
    for number, band in enumerate(model.bands):
        units += _images(model, band, {"EXTVER": number + 1, "BAND": _ascii(band.band)})
        for field in _STORED.values():
            del rest[f"bands.{number}.{field}"]
    if model.mass is not None:
        units += _mass_tables(model.mass)
    if model.bands:
        columns = {name: [float(getattr(band, name)) for band in model.bands] for name in _BAND_COLUMNS}
        labelled = {"band": [_ascii(band.band) for band in model.bands]}
        units.append(_table("BANDS", labelled | columns | {"offset": [band.offset for band in model.bands]}))
    text = json.dumps({name: [array.dtype.str, array.shape, array.tolist()] for name, array in rest.items()})
    units.append(fits.ImageHDU(np.frombuffer(text.encode(), np.uint8), name="RECORD"))
    with atomic(path) as scratch:
        fits.HDUList(units).writeto(scratch, output_verify="ignore", overwrite=True)


def read_model[Model: "LensModel"](path: str | Path, cls: type[Model]) -> Model:
    with open_fits(path) as units:
        check_format(path, KIND, FORMAT_VERSION, units[0].header.get("FORMAT"), units[0].header.get("FORMATV"))
        if "RECORD" not in units:
            raise InputError(f"{path} is not a whole {KIND}.")
        stored = json.loads(units["RECORD"].data.tobytes())
        arrays = {name: np.array(values, kind).reshape(shape) for name, (kind, shape, values) in stored.items()}
        for unit in units:
            if field := _STORED.get(unit.name):
                pixels = unit.data.astype(bool if unit.name == "MASK" else unit.data.dtype.newbyteorder("="))
                if unit.name == "SOURCE":
                    pixels /= unit.header["FLUXSCAL"]
                arrays[f"bands.{unit.ver - 1}.{field}"] = pixels if field in LIGHT else pixels[None]
        return rebuilt(cls, arrays)


def _images(model: "LensModel", band: BandModel, labels: Cards) -> list[fits.ImageHDU]:
    flux: Cards = {"BUNIT": _ascii(band.unit)}
    units = []
    if math.isfinite(band.zero_point):
        flux["MAGZERO"] = band.zero_point
    header = fits.Header(labels)
    if band.wcs_header:
        header += fits.Header.fromstring(band.wcs_header)
        for axis, first in enumerate(band.corner.tolist(), 1):
            header[f"CRPIX{axis}"] -= first
    else:
        header.update(_tangent_wcs(model, band.to_frame))
    header.update(XCORNER=int(band.corner[0]), YCORNER=int(band.corner[1]))
    with_unit = header + fits.Header(flux)
    for name in _ON_THE_WINDOW:
        pixels = band.mask.astype(np.uint8) if name == "mask" else getattr(band, name)
        units.append(fits.ImageHDU(pixels, header if name == "mask" else with_unit, name))
    # A surface brightness stays one on the source's smaller pixels, and each of them then stands for less flux.
    scale = (band.pixel_scale / band.source_pixel_scale) ** 2 if is_surface_brightness(band.unit) else 1.0
    if "MAGZERO" in flux:
        flux["MAGZERO"] = band.zero_point + 2.5 * math.log10(scale)
    source = labels | _tangent_wcs(model, band.source_to_frame) | flux | {"FLUXSCAL": scale}
    units.append(fits.ImageHDU(band.source * scale, fits.Header(source), "SOURCE"))
    return [*units, fits.ImageHDU(band.observation.psf[0].numpy(), fits.Header(labels), "PSF")]


def _tangent_wcs(model: "LensModel", to_frame: np.ndarray) -> Cards:
    """Of a grid in the lens's frame. A lens with no place on the sky is put at RA = Dec = 0."""
    centre = np.zeros(2) if model.mass is None else np.array([model.mass.x, model.mass.y])
    axes = np.diag([-1.0, 1.0]) if model.sky_axes is None else model.sky_axes
    reference, matrix = np.linalg.solve(to_frame[:, :2], centre - to_frame[:, 2]) + 1, axes @ to_frame[:, :2] / 3600
    cards: Cards = {"CTYPE1": "RA---TAN", "CTYPE2": "DEC--TAN", "RADESYS": "ICRS"}
    cards |= {"CRVAL1": model.ra, "CRVAL2": model.dec, "CRPIX1": reference[0], "CRPIX2": reference[1]}
    if math.isnan(model.ra):
        cards |= {"CRVAL1": 0.0, "CRVAL2": 0.0, "WCSNAME": "nominal"}
    return cards | {f"CD{i + 1}_{j + 1}": value for (i, j), value in np.ndenumerate(matrix)}


def _mass_tables(mass: MassFit) -> list[fits.BinTableHDU]:
    values = {"parameter": MEASURED, "value": [float(getattr(mass, name)) for name in MEASURED]}
    tables = [_table("MASS", values | {"error": list(mass.errors.values()), "covariance": mass.covariance})]
    if len(mass.companions):
        tables.append(_table("COMPANIONS", dict(zip(("einstein_radius", "x", "y"), mass.companions.T, strict=True))))
    return tables


def _table(name: str, columns: dict[str, Any]) -> fits.BinTableHDU:
    arrays = {column: np.asarray(values) for column, values in columns.items()}
    kinds = [
        (column, f"S{max(1, array.itemsize // 4)}" if array.dtype.kind == "U" else ">f8", array.shape[1:])
        for column, array in arrays.items()
    ]
    return fits.BinTableHDU(np.rec.fromarrays(list(arrays.values()), dtype=kinds), name=name)


def _ascii(text: str) -> str:
    """As near as a header can hold it. RECORD keeps every text exactly."""
    return text.encode("unicode_escape").decode("ascii")

"""`sensitivity.fits`: one image extension for each lens. Any layers are in the primary array."""

import json
import re
import string
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

import numpy as np
from astropy.io import fits

from sensitivity.maps.layers import MapLayers
from sensitivity.maps.map import SensitivityMap
from simlens.runtime.errors import InputError
from simlens.runtime.fits_images import open_fits
from simlens.runtime.storage import atomic, check_format

KIND, FORMAT_VERSION = "simlens sensitivity file", 2
_OPTIONAL = {
    "BAND": "",
    "IDENTITY": "",
    "IMAGES": "what the haloes were put into",
    "ZLENS": "",
    "ZSOURCE": "",
    "XCENTRE": "[arcsec] of map and lens, in the image",
    "YCENTRE": "[arcsec] of map and lens, in the image",
    "MASSDEF": "",
    "CONCREL": "",
    "DARKMAT": "",
    "COSMO": "",
    "DETECTOR": "",
    "FPRATE": "false-positive rate",
    "MUERROR": "relative error of the CDM count",
    "CALLS": "detector calls spent",
    "AREA": "[arcsec2] of the searched region",
    "MASSDARK": "[Msun] of dark matter in that region",
}
_COMMENTS = {"PIXSCALE": "[arcsec]", "THETA_E": "[arcsec]", "MASS2TE": "[Msun] within 2 THETA_E", **_OPTIONAL}
_READ = {"EXTNAME", "FORMATV", "LAYERS", "PLANES", *_COMMENTS}
_WCS = re.compile(r"C(TYPE|UNIT|RVAL|RPIX|DELT)\d|(PC|CD|PV)\d_\d+|L(ON|AT)POLE|RADESYS|EQUINOX")
_USERS_TEXT = "EXTNAME", "BAND", "DETECTOR", "CONCREL"
_SAFE = "".join(sorted(set(string.punctuation) - set("%'&"))) + " "


def save_maps(path: str | Path, maps: Iterable[SensitivityMap]) -> None:
    """The counterpart of `read_maps`."""
    hdus = fits.HDUList(fits.PrimaryHDU(header=fits.Header({"FORMAT": KIND, "FORMATV": FORMAT_VERSION})))
    cubes = list[np.ndarray]()
    for one in maps:
        hdu = fits.ImageHDU(one.log_mass.astype(np.float32))
        required = {"PIXSCALE": one.pixel_scale, "THETA_E": one.einstein_radius, "MASS2TE": one.host_mass}
        labels = {"EXTNAME": one.name, "FORMATV": FORMAT_VERSION, "BUNIT": "dex(solMass)"}
        for keyword, value in {**labels, **required, **one.header, **one.wcs}.items():
            hdu.header[keyword] = _encoded(value) if keyword in _USERS_TEXT else value, _COMMENTS.get(keyword, "")
        if one.layers is not None:
            hdu.header["LAYERS"] = len(cubes), "its row of the primary array"
            hdu.header["PLANES"] = json.dumps(one.layers.description(), separators=(",", ":"))
            cubes.append(one.layers.log_mass.astype(np.float32))
        hdus.append(hdu)
    if len({cube.shape for cube in cubes}) > 1:
        raise InputError("Maps of different dark-matter models cannot share a file.")
    if cubes:
        hdus[0].data, hdus[0].header["EXTEND"] = np.array(cubes), True
    with atomic(path) as scratch:
        hdus.writeto(scratch)


def _encoded(text: str) -> str:
    """Percent-encoded. A header holds only ASCII, drops spaces at the end, and gives ' and & meanings of their own."""
    return re.sub(r"^ | $", "%20", quote(text, safe=_SAFE))


def read_maps(path: str | Path) -> Iterator[SensitivityMap]:
    """The maps of a file, ours or another code's, one at a time."""
    found = False
    with open_fits(Path(path)) as hdus:
        for hdu in hdus:
            if not hdu.is_image or not hdu.shape or (hdu is hdus[0] and hdu.header.get("FORMAT") == KIND):
                continue
            log_mass, unnamed, where, found = np.array(hdu.data, float), hdu.name, f"{path}[{hdu.name}]", True
            header = {card.keyword: card.value for card in hdu.header.cards if card.keyword in _READ}
            header |= {keyword: unquote(str(header[keyword])) for keyword in _USERS_TEXT if keyword in header}
            wcs = {card.keyword: card.value for card in hdu.header.cards if _WCS.fullmatch(card.keyword)}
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
            layers = _layers(hdus[0], header, where) if "LAYERS" in header else None
            yield SensitivityMap(header.get("EXTNAME", unnamed), log_mass, scale, radius, mass, extra, wcs, layers)
    if not found:
        raise InputError(f"{path} holds no maps.")


def _layers(primary: fits.PrimaryHDU, header: dict[str, Any], where: str) -> MapLayers:
    try:
        if len(primary.shape) == 6:
            return MapLayers.described(
                np.array(primary.data[header["LAYERS"]], np.float32), json.loads(header["PLANES"])
            )
    except (LookupError, TypeError, ValueError):
        pass
    raise InputError(f"{where} has lost its layers: keep the file's primary array, and the headers LAYERS and PLANES.")

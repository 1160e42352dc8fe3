"""The flux unit of an image and its AB zero point, as each observatory's headers state them."""

import math
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import cache

from astropy import units
from astropy.io import fits

_AB_JANSKY = 8.90
"""The AB magnitude of 1 Jy."""
_AB_FLAM = -2.408
"""The AB magnitude of 1 erg/s/cm²/Å at a pivot wavelength of 1 Å."""


def unit_of(headers: Sequence[fits.Header]) -> str:
    """The first BUNIT in `headers`, or nothing."""
    return str(_first(headers, "BUNIT") or "").strip()


def is_surface_brightness(unit: str) -> bool:
    """Whether a pixel's value is per solid angle, as JWST's MJy/sr is, and so does not grow with its area."""
    return _jansky(unit, 1.0) is not None


def zero_point_of(headers: Sequence[fits.Header], pixel_scale: float) -> float | None:
    """The AB magnitude of a pixel whose value is 1, from an image's header and then its file's primary header."""
    unit = unit_of(headers)
    # A physical unit comes first, since a converted image keeps the keywords of its old calibration.
    if jansky := _jansky(unit, None) or _jansky(unit, pixel_scale**2):
        return _AB_JANSKY - 2.5 * math.log10(jansky)
    if stated := _positive(headers, "MAGZERO"):
        return stated
    flux, pivot = _positive(headers, "PHOTFLAM"), _positive(headers, "PHOTPLAM")
    seconds = _positive(headers, "EXPTIME") if unit.upper().removesuffix("S") in ("ELECTRON", "COUNT", "DN") else 1
    return _AB_FLAM - 2.5 * math.log10(flux * pivot**2 / seconds) if flux and pivot and seconds else None


@cache
def _jansky(unit: str, area: float | None) -> float | None:
    """`unit` in Jy if it is a flux density or, given an `area` in arcsec², if it is a surface brightness."""
    with suppress(ValueError, TypeError):
        flux = 1 * units.Unit(re.sub("(?i)jansky", "Jy", unit).replace("nanoJy", "nJy").replace("microJy", "uJy"))
        return float((flux if area is None else flux * area * units.arcsec**2).to_value(units.Jy))
    return None


def _first(headers: Sequence[fits.Header], keyword: str) -> object:
    with suppress(fits.VerifyError):
        return next((header[keyword] for header in headers if keyword in header), None)
    return None


def _positive(headers: Sequence[fits.Header], keyword: str) -> float | None:
    value = _first(headers, keyword)
    return float(value) if isinstance(value, int | float) and 0 < value < math.inf else None

"""Where an image lies on the sky, as `astropy.wcs` reads its header: pixel scale and orientation."""

import re
import warnings
from typing import TYPE_CHECKING

import numpy as np
from astropy.io import fits
from astropy.utils.exceptions import AstropyWarning

from simlens.runtime.errors import InputError

if TYPE_CHECKING:
    from astropy.wcs import WCS

_SCALE = re.compile(r"CDELT[12]|(CD|PC)[12]_[12]")
_LOOKUP_TABLES = re.compile(r"(CPDIS|CPERR|DP|D2IM\w*)[12].*|D2IM\w+|AXISCORR")
_SIP = re.compile(r"[AB]P?_(ORDER|\d+_\d+)")


def celestial_wcs(header: fits.Header) -> "WCS | None":
    """The WCS of an image's two axes, if the header gives a valid one in celestial coordinates.

    Distortions in lookup tables are left out, since a cutout keeps their keywords but not their extensions.
    So are the SIP keywords that drizzled images inherit without the -SIP that declares them.
    """
    from astropy.wcs import WCS  # Slow to import, and only reading an image needs it.

    header = header.copy()
    try:
        declares_sip = str(header.get("CTYPE1", "")).endswith("-SIP")
        for keyword in set(header):
            if _LOOKUP_TABLES.fullmatch(keyword) or (_SIP.fullmatch(keyword) and not declares_sip):
                header.remove(keyword, ignore_missing=True, remove_all=True)
            elif keyword in ("CUNIT1", "CUNIT2"):
                header[keyword] = re.sub("^deg.*", "deg", str(header[keyword] or "").lower())
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", AstropyWarning)  # wcslib reports each old keyword that it translates.
            wcs = WCS(header, naxis=2)
    except (ValueError, TypeError, KeyError, MemoryError, fits.VerifyError):  # wcslib raises all of these.
        return None
    return wcs if wcs.is_celestial else None


def pixel_scale_of(header: fits.Header, origin: str) -> float | None:
    """Arcsec per pixel; None where the header gives no scale. Errors name `origin`."""
    if not any(map(_SCALE.fullmatch, header)):
        return None
    if (wcs := _angular_wcs(header)) is None:
        raise InputError(f"{origin}: its WCS gives no angular scale. Give pixel_scale in arcsec.")
    longest, shortest = np.linalg.svd(3600 * wcs.pixel_scale_matrix, compute_uv=False)
    if longest > 1.02 * shortest:
        raise InputError(
            f"{origin}: its WCS has pixels of {longest:.4g}″ by {shortest:.4g}″. Resample to square pixels."
        )
    return float(np.sqrt(longest * shortest))


def sky_axes_of(header: fits.Header, pixel: tuple[float, float] | None = None) -> np.ndarray | None:
    """The matrix, of determinant ±1, from offsets in x and y to offsets east and north, at `pixel` or the middle."""
    if not any(map(_SCALE.fullmatch, header)) or (wcs := _angular_wcs(header)) is None:
        return None
    if (tangent := tangent_at(wcs, pixel or ((header["NAXIS1"] - 1) / 2, (header["NAXIS2"] - 1) / 2))) is None:
        return None
    return tangent[1] / np.sqrt(abs(np.linalg.det(tangent[1])))


def tangent_at(wcs: "WCS", pixel: tuple[float, float]) -> tuple[np.ndarray, np.ndarray] | None:
    """ICRS RA and Dec in degrees of a 0-based `pixel`, and the matrix from offsets there to arcsec east and north."""
    x, y = pixel[0] + np.array([0, 1, 0]), pixel[1] + np.array([0, 0, 1])
    if wcs.wcs.ctype[0].startswith("RA--") and wcs.wcs.radesys == "ICRS":  # The usual case needs no slow SkyCoord.
        degrees = np.array(wcs.pixel_to_world_values(x, y))
    else:
        try:
            points = wcs.pixel_to_world(x, y).icrs
        except (ValueError, AttributeError):  # A frame that astropy cannot convert.
            return None
        degrees = np.array([points.ra.deg, points.dec.deg])
    ra, dec = np.radians(degrees)
    east = np.cos(dec[1:]) * np.sin(ra[1:] - ra[0])
    north = np.sin(dec[1:]) * np.cos(dec[0]) - np.cos(dec[1:]) * np.sin(dec[0]) * np.cos(ra[1:] - ra[0])
    matrix = 3600 * np.degrees([east, north])
    return (degrees[:, 0], matrix) if np.isfinite(matrix).all() else None


def _angular_wcs(header: fits.Header) -> "WCS | None":
    """The celestial WCS, or else the header's scale and rotation taken as offsets east and north."""
    if wcs := celestial_wcs(header):
        return wcs
    offsets = fits.Header({"CTYPE1": "RA---TAN", "CTYPE2": "DEC--TAN"})
    offsets.extend(
        card for card in header.cards if _SCALE.fullmatch(card.keyword) or card.keyword[:5] in ("CUNIT", "CROTA")
    )
    return celestial_wcs(offsets)

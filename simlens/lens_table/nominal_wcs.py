"""A WCS for images that have no place on the sky."""

from astropy.wcs import WCS


def nominal_wcs(shape: tuple[int, int], pixel_scale: float) -> WCS:
    """North is up, east is left, and the middle of an image of this `shape` lies at RA = Dec = 0."""
    wcs = WCS(naxis=2)
    wcs.wcs.ctype = "RA---TAN", "DEC--TAN"
    wcs.wcs.crpix = (shape[1] + 1) / 2, (shape[0] + 1) / 2
    wcs.wcs.cdelt = -pixel_scale / 3600, pixel_scale / 3600
    return wcs

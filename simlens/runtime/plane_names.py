"""What the extensions of FITS files are called, for lens cutouts and source mosaics alike."""

import re

NOISE = {
    "sigma": ("ERR", "ERROR", "SIGMA", "SIG", "RMS", "STD", "UNCERT"),
    "variance": ("VAR", "VARIANCE"),
    "weight": ("WHT", "WEIGHT", "WGT", "IVAR", "INVVAR", "IVM"),
}
"""Noise maps, by what their pixels hold. A weight is an inverse variance."""
ANY_NOISE = (*(name for names in NOISE.values() for name in names), "NOISE")
PSF = ("PSF", "PSFIMAGE")
MASK = ("MASK",)
FLAGS = ("DQ", "FLG", "FLAG", "FLAGS")
"""A pipeline's data-quality flags, where 0 marks a good pixel."""
_OTHER = ("AREA", "BKG", "BACKGROUND", "CON", "CTX", "CONTEXT", "EXP", "EXPTIME", "SEG", "SEGMENTATION")
_NOT_SKY = {*ANY_NOISE, *PSF, *MASK, *FLAGS, *_OTHER}


def is_sky(name: str) -> bool:
    """Whether a plane or file of this name shows the sky: SCI and GAL_12 do, and VAR_POISSON and f814w_wht do not."""
    words = re.findall("[A-Z]+", name.upper())
    ends = {word.removesuffix("MAP") for word in words[:1] + words[-1:]}
    return "SCI" in words or not ends & _NOT_SKY

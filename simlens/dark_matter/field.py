"""How many field haloes there are and how concentrated they are, from colossus. Masses are M200c in M☉."""

from dataclasses import dataclass
from functools import lru_cache
from threading import Lock

import numpy as np
from numpy.typing import ArrayLike
from scipy.interpolate import CubicSpline

from simlens.lensing.cosmology import MAX_REDSHIFT, Distances
from simlens.runtime.errors import InputError

LOG_MASS = np.linspace(7, 11.5, 10)
"""The range of field haloes, and the nodes between which logarithms are interpolated."""
_PLANCK = {"sigma8": 0.8159, "n": 0.9667, "baryon_share": 0.157}
"""For a cosmology that does not state them."""
_COLOSSUS = Lock()


@dataclass(frozen=True)
class FieldTables:
    """Each maps ln(1 + z) to values at `LOG_MASS`, for cold dark matter."""

    log_abundance: CubicSpline
    """log10 of the Sheth–Tormen haloes per dex and comoving kpc³."""
    log_concentration: CubicSpline
    """log10 of the median r200 / r_s of Ludlow et al. (2016)."""


@lru_cache(maxsize=4)
def field_tables(distances: Distances) -> FieldTables:
    """Tabulated once for each cosmology."""
    from colossus.cosmology import cosmology
    from colossus.halo.concentration import concentration
    from colossus.lss.mass_function import massFunction

    ours, log_expansion = distances.cosmology, np.linspace(0, np.log1p(MAX_REDSHIFT), 32)
    if not 0 < ours.Om0 <= 1:
        raise InputError(f"Field haloes need a cosmology with 0 < Om0 ≤ 1, and {distances.name} has {ours.Om0:g}.")
    stated = _PLANCK | dict(ours.meta)
    parameters = {"H0": distances.hubble_constant, "Om0": ours.Om0, "sigma8": stated["sigma8"], "ns": stated["n"]}
    parameters |= {"Ob0": ours.Ob0 or stated["baryon_share"] * ours.Om0, "flat": distances.curvature == 0}
    parameters |= {} if parameters["flat"] else {"Ode0": ours.Ode0}
    if hasattr(ours, "w0"):
        parameters |= {"de_model": "w0wa", "w0": ours.w0, "wa": getattr(ours, "wa", 0.0)}
    with _COLOSSUS:  # It has one cosmology for the whole process, which may be the user's.
        theirs = cosmology.current_cosmo
        try:
            cosmology.setCurrent(cosmology.Cosmology("simlens", persistence="", print_warnings=False, **parameters))
            h, redshifts = distances.hubble_constant / 100, np.expm1(log_expansion).tolist()
            counts = [massFunction(10**LOG_MASS * h, z, model="sheth99", q_out="dndlnM") for z in redshifts]
            shapes = [concentration(10**LOG_MASS * h, "200c", z, model="ludlow16") for z in redshifts]
        finally:
            cosmology.setCurrent(theirs)
    per_dex = np.log(10) * np.maximum(counts, 1e-100) * (h / 1e3) ** 3
    return FieldTables(CubicSpline(log_expansion, np.log10(per_dex)), CubicSpline(log_expansion, np.log10(shapes)))


def at_mass(table: np.ndarray, row: np.ndarray, log_mass: np.ndarray) -> np.ndarray:
    """`table` [..., nodes of `LOG_MASS`] at each flat `row` and `log_mass`, continued straight beyond its ends."""
    place = (log_mass - LOG_MASS[0]) / (LOG_MASS[1] - LOG_MASS[0])
    node = place.astype(int).clip(0, len(LOG_MASS) - 2)
    below, above = (table.ravel()[row * len(LOG_MASS) + node + step] for step in (0, 1))
    return below + (above - below) * (place - node)


def warm_suppression(mass: ArrayLike, log_m_hm: ArrayLike) -> np.ndarray:
    """The share of field haloes that warm dark matter keeps: 1 / (1 + 1.95 (M_hm/m)^0.8) (Lovell 2020)."""
    return 1 / (1 + 1.95 * (np.power(10.0, log_m_hm) / mass) ** 0.8)

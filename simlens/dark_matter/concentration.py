"""Concentration relations: how large a subhalo of a given mass is. v_max is in km/s, and r_max in kpc."""

from typing import Annotated, Literal, Protocol

import numpy as np
from numpy.typing import ArrayLike

from simlens.profiles.haloes import GRAVITY, MASS_AT_R_MAX, R_MAX_PER_SCALE, cold_r_max
from simlens.runtime.user_parts import fingerprint_of, user_part


class ConcentrationRelation(Protocol):
    """Any function or object like this can be given as `haloes.relation`."""

    def __call__(self, mass: np.ndarray, /) -> np.ndarray:
        """The median r_max in kpc of haloes whose M_max is `mass`, in M☉."""


def _relation_fingerprint(relation: ConcentrationRelation) -> str:
    radius = r_max(np.geomspace(1e6, 1e11, 51), relation)
    if not radius.all():
        raise ValueError("its radii must be above zero")
    return fingerprint_of(radius)


Relation = Annotated[
    Literal["oriordan2023", "moline2023"] | ConcentrationRelation,
    user_part(
        ("oriordan2023", "moline2023"),
        "a function from an array of masses to their radii",
        _relation_fingerprint,
    ),
]
_V_MAX = np.geomspace(0.05, 1000, 1000)
_CONCENTRATION = np.geomspace(0.5, 2000, 400)
_ENCLOSED = (np.log1p(_CONCENTRATION) - _CONCENTRATION / (1 + _CONCENTRATION)) / MASS_AT_R_MAX


def m_max(v_max: ArrayLike, r_max: ArrayLike) -> np.ndarray:
    """The mass within r_max in M☉."""
    return np.square(v_max) * r_max / GRAVITY


def r_max(mass: ArrayLike, relation: Relation = "oriordan2023", hubble_constant: float = 67.74) -> np.ndarray:
    """r_max in kpc of haloes with M_max = `mass`."""
    if callable(relation):
        return np.broadcast_to(relation(np.asarray(mass)), np.shape(mass))
    return cold_r_max(mass) if relation == "oriordan2023" else _moline2023(mass, hubble_constant)


def m200_and_concentration(
    mass: np.ndarray, radius: np.ndarray, density_of_universe: ArrayLike
) -> tuple[np.ndarray, np.ndarray]:
    """M200c and r200 / r_s of the NFW haloes with this M_max and r_max, for a critical density in M☉ / kpc³."""
    contrast = np.log(mass / radius**3 / np.multiply(800 / 3 * np.pi, density_of_universe))
    tabulated = np.log((_CONCENTRATION / R_MAX_PER_SCALE) ** 3 / _ENCLOSED)
    concentration = np.interp(contrast, tabulated, _CONCENTRATION)
    return mass * (np.log1p(concentration) - concentration / (1 + concentration)) / MASS_AT_R_MAX, concentration


def warm_inflation(mass: ArrayLike, log_m_hm: ArrayLike) -> np.ndarray:
    """How much larger a warm halo is than a cold one: c_warm/c_cold = (1 + 60 M_hm/m)^−0.17 (Bose et al. 2016)."""
    return (1 + np.divide(60 * np.power(10.0, log_m_hm), mass)) ** 0.17


def _moline2023(mass: ArrayLike, hubble_constant: float) -> np.ndarray:
    concentration = 1.75e5 * np.polynomial.polynomial.polyval(np.log10(_V_MAX), [1, -0.90368, 0.2749, -0.028])
    radius = np.sqrt(2 / concentration) * _V_MAX / (hubble_constant / 1e3)
    return np.exp(np.interp(np.log(mass), np.log(m_max(_V_MAX, radius)), np.log(radius)))

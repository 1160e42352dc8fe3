"""How large a subhalo of a given M_max is: relations between v_max (km/s) and r_max (kpc)."""

from collections.abc import Callable
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from simlens.lensing.cosmology import GRAVITY

Relation = Literal["oriordan2023", "moline2023"]


def _oriordan2023(v_max: np.ndarray, hubble_constant: float) -> np.ndarray:
    return 0.344 * (v_max / 10) ** 1.607


def _moline2023(v_max: np.ndarray, hubble_constant: float) -> np.ndarray:
    concentration = 1.75e5 * np.polynomial.polynomial.polyval(np.log10(v_max), [1, -0.90368, 0.2749, -0.028])
    return np.sqrt(2 / concentration) * v_max / (hubble_constant / 1e3)


_RELATIONS: dict[Relation, Callable[[np.ndarray, float], np.ndarray]] = {
    "oriordan2023": _oriordan2023,
    "moline2023": _moline2023,
}
_V_MAX = np.geomspace(0.05, 1000, 1000)


def m_max(v_max: ArrayLike, r_max: ArrayLike) -> np.ndarray:
    """The mass within r_max in M☉."""
    return np.square(v_max) * r_max / GRAVITY


def r_max(mass: ArrayLike, relation: Relation = "oriordan2023", hubble_constant: float = 67.74) -> np.ndarray:
    """r_max in kpc of haloes with M_max = `mass`."""
    radius = _RELATIONS[relation](_V_MAX, hubble_constant)
    return np.exp(np.interp(np.log(mass), np.log(m_max(_V_MAX, radius)), np.log(radius)))


def warm_inflation(mass: ArrayLike, log_m_hm: float) -> np.ndarray:
    """How much larger a warm halo is than a cold one: c_warm/c_cold = (1 + 60 M_hm/m)^−0.17 (Bose et al. 2016)."""
    return (1 + np.divide(60 * 10**log_m_hm, mass)) ** 0.17

"""Subhalo mass functions, normalised as in O'Riordan's Eqs 1–3. Masses are in M☉."""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Annotated, Literal, Protocol

import numpy as np
from numpy.typing import ArrayLike
from scipy.integrate import cumulative_simpson, simpson

from simlens.runtime.user_parts import UserPart, fingerprint_of, user_part

LOG_MASS_RANGE = (6.0, 11.0)
_LOG_MASS = np.linspace(*LOG_MASS_RANGE, 2001)


class MassFunctionShape(Protocol):
    """Any function or object like this can be given as `haloes.mass_function`."""

    def __call__(self, mass: np.ndarray, half_mode_mass: float, /) -> np.ndarray:
        """dn/dm at each `mass`, up to one constant factor. A `half_mode_mass` of 0 is cold dark matter."""

    def __hash__(self) -> int: ...


def lovell2020(mass: np.ndarray, half_mode_mass: float) -> np.ndarray:
    """The built-in shape."""
    return mass**-1.9 * (1 + 1.1 * half_mode_mass / mass) ** -0.5


def shape_fingerprint(shape: MassFunctionShape) -> str:
    return fingerprint_of([shape(10 ** _LOG_MASS[::40], half_mode_mass) for half_mode_mass in (0, 1e7, 1e9, 1e11)])


SHAPE_NEEDS = "a function from an array of masses and the half-mode mass to dn/dm"
Shape = Annotated[Literal["lovell2020"] | MassFunctionShape, user_part(["lovell2020"], SHAPE_NEEDS, shape_fingerprint)]


def describe_shape(shape: Shape) -> str:
    """What results record of it."""
    if shape == "lovell2020":
        return "dn/dm ~ m^-1.9 (1 + 1.1 M_hm/m)^-0.5 over 1e6-1e11 Msun (Lovell 2020)"
    return f"your own, {shape.fingerprint if isinstance(shape, UserPart) else shape_fingerprint(_function(shape))}"


def _function(shape: Shape) -> MassFunctionShape:
    return shape if callable(shape) else lovell2020


@lru_cache(maxsize=16)
def _cold_mass(shape: Shape) -> float:
    return float(simpson(np.log(10) * 100**_LOG_MASS * _function(shape)(10**_LOG_MASS, 0), x=_LOG_MASS))


@dataclass(frozen=True)
class MassFunction:
    """How many subhaloes there are of each mass from 1e6 to 1e11 M☉. Counts are per solar mass of the host lens.

    `f_sub` is the share of the host's mass that would be in subhaloes if dark matter were cold.
    """

    f_sub: float = 0.01
    log_m_hm: float | None = None
    """log10 of the half-mode mass; None is CDM."""
    log_m_cutoff: float | None = None
    """Haloes lighter than this are left out. The heavier ones keep their numbers."""
    shape: Shape = "lovell2020"
    """The built-in dn/dm, or a `MassFunctionShape` of your own."""

    def per_dex(self, log_mass: ArrayLike) -> np.ndarray:
        """dn/dlog10 m, before any cutoff."""
        mass, shape = np.power(10.0, log_mass), _function(self.shape)
        half_mode_mass = 0 if self.log_m_hm is None else 10.0**self.log_m_hm
        return self.f_sub / _cold_mass(self.shape) * np.log(10) * mass * shape(mass, half_mode_mass)

    def above(self, log_mass: ArrayLike = -np.inf) -> np.ndarray:
        """Haloes heavier than `log_mass`: by default all of them, and none for +inf."""
        return np.interp(np.maximum(log_mass, self.lowest), _LOG_MASS, self._above)

    def log_mass_at(self, count: ArrayLike) -> np.ndarray:
        """The inverse of `above`: uniform counts give masses drawn from the mass function."""
        return np.interp(np.negative(count), -self._above, _LOG_MASS)

    @property
    def lowest(self) -> float:
        """log10 of the lightest halo."""
        return max(LOG_MASS_RANGE[0], self.log_m_cutoff or 0)

    @cached_property
    def _above(self) -> np.ndarray:
        from_top = cumulative_simpson(self.per_dex(_LOG_MASS[::-1]), dx=_LOG_MASS[1] - _LOG_MASS[0], initial=0)
        return np.maximum.accumulate(from_top)[::-1].copy()  # Simpson's rule can step back at a sharp cutoff.


def thermal_relic_mass(log_m_hm: ArrayLike) -> np.ndarray:
    """The particle mass in keV with this half-mode mass: M_hm = 3e8 M☉ (m / 3.3 keV)^−3.33."""
    return 3.3 * (np.power(10.0, log_m_hm) / 3e8) ** (-1 / 3.33)

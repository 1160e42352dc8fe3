"""The subhalo mass function of Lovell (2020), as O'Riordan's Eqs 1–3 normalise it. Masses are in M☉."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike
from scipy.integrate import cumulative_simpson

LOG_MASS_RANGE = (6.0, 11.0)
SLOPE = -1.9
DESCRIPTION = "dn/dm ~ m^-1.9 (1 + 1.1 M_hm/m)^-0.5 over 1e6-1e11 Msun (Lovell 2020)"

_LOG_MASS = np.linspace(*LOG_MASS_RANGE, 2001)
_CDM_MASS = float(np.diff(10 ** ((SLOPE + 2) * np.array(LOG_MASS_RANGE)))[0] / (SLOPE + 2))


@dataclass(frozen=True)
class MassFunction:
    """Counts per solar mass of host. `f_sub` is the share of the host's mass in subhaloes if it were cold."""

    f_sub: float = 0.01
    log_m_hm: float | None = None
    """log10 of the half-mode mass; None is CDM."""
    log_m_cutoff: float | None = None
    """Haloes lighter than this are left out. The heavier ones keep their numbers."""

    def per_dex(self, log_mass: ArrayLike) -> np.ndarray:
        """dn/dlog10 m, before any cutoff."""
        mass = np.power(10.0, log_mass)
        suppression = 1 if self.log_m_hm is None else (1 + 1.1 * 10**self.log_m_hm / mass) ** -0.5
        return self.f_sub / _CDM_MASS * np.log(10) * mass ** (SLOPE + 1) * suppression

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
        return from_top[::-1].copy()


def thermal_relic_mass(log_m_hm: ArrayLike) -> np.ndarray:
    """The particle mass in keV with this half-mode mass: M_hm = 3e8 M☉ (m / 3.3 keV)^−3.33."""
    return 3.3 * (np.power(10.0, log_m_hm) / 3e8) ** (-1 / 3.33)

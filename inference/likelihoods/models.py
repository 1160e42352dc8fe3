"""The dark-matter models that posteriors are integrated over, which also set the priors."""

from functools import lru_cache

import numpy as np

from simlens.dark_matter.mass_function import MassFunction, Shape

LOG_M_HM = np.linspace(6, 11, 101)
"""The prior is uniform over this grid."""
F_SUB_PRIOR = (1e-3, 1e-1)
"""Log-uniform."""
F_SUB_BINS = 40


@lru_cache(maxsize=8)
def models(shape: Shape = "lovell2020") -> list[MassFunction]:
    """CDM, then each half-mode mass, per unit f_sub."""
    return [MassFunction(1.0, log_m_hm, shape=shape) for log_m_hm in (None, *LOG_M_HM.tolist())]


def model_index(log_m_hm: float) -> int:
    """The place in `models` of the nearest half-mode mass."""
    return 1 + int(np.abs(LOG_M_HM - log_m_hm).argmin())


def f_sub_edges(f_sub: float | None) -> np.ndarray:
    """Bins of equal prior mass. A fixed `f_sub` is one bin without width."""
    return np.geomspace(*F_SUB_PRIOR, F_SUB_BINS + 1) if f_sub is None else np.full(2, f_sub)


def f_sub_nodes(f_sub: float | None, detections: int) -> np.ndarray:
    """[bins, nodes] evenly through each bin, closer together than the likelihood's peak is wide."""
    edges, count = np.log(f_sub_edges(f_sub)), 1 if f_sub else 1 + int(np.sqrt(detections) / 8)
    return np.exp(edges[:-1, None] + np.diff(edges)[:, None] * (np.arange(count) + 0.5) / count)

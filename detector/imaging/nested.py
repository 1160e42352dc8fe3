"""The marginal evidence by nested sampling (Vegetti et al., Eq. 10), in a box about the optimum."""

import hashlib
import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from detector.fit.freedoms import cost_of
from detector.fit.settings import EFFORTS
from detector.fit.solution import Solution
from detector.imaging.search import Comparison, on_data_of
from simlens.runtime.devices import map_chunks
from simlens.runtime.shards import Arrays

Cache = Callable[[str, Callable[[], Arrays]], Arrays]
"""Gives what was stored under a name, or else computes and stores it."""
_HALF_WIDTH, _FROZEN = 5.0, 1e-4
"""Of the box in posterior σ, and the prior width under which a parameter is switched off."""


@dataclass(frozen=True)
class Sampled:
    """A candidate's evidence by both methods, on the same coarser cells."""

    delta_log_evidence: float
    error: float
    laplace: float
    halo: np.ndarray
    """[2, 3] posterior mean and standard deviation of log mass, x and y."""


def confirm(candidate: Comparison, live_points: int, seed: int, cache: Cache) -> Sampled:
    """Sample the smooth and the clumpy model. A repeat replays the batches that `cache` holds."""
    detail = replace(EFFORTS["normal"].medium, regularisation=candidate.clumpy.detail.regularisation)
    detail = replace(detail, nodes=min(detail.nodes, candidate.clumpy.detail.nodes))
    clumpy = candidate.clumpy.recut(candidate.clumpy.views, detail)
    smooth = on_data_of(clumpy, candidate.smooth)
    pair = replace(candidate, smooth=smooth.adapted().optimised(), clumpy=clumpy.adapted().optimised())
    smooth_evidence, smooth_error, _ = _integrate(pair.smooth.solution, None, live_points, seed, cache)
    evidence, error, moments = _integrate(pair.clumpy.solution, pair.log_prior_volume, live_points, seed, cache)
    costs = [cost_of(one, pair.config.multipoles) for one in (pair.smooth, pair.clumpy)]
    delta = evidence - smooth_evidence + costs[0] - costs[1]
    return Sampled(delta, math.hypot(error, smooth_error), pair.delta_log_evidence, moments[:, -3:])


def _integrate(
    best: Solution, log_halo_volume: float | None, live_points: int, seed: int, cache: Cache
) -> tuple[float, float, np.ndarray]:
    """ln E, its error, and the mean and spread of the free parameters. The sources' priors stay as they are."""
    from nautilus import Sampler

    free = (best.mass.width[0] > _FROZEN).nonzero()[:, 0]
    gaussian = free if log_halo_volume is None else free[:-3]
    axes, middle = 2 * _HALF_WIDTH * _posterior_axes(best, free), best.parameters[0, free].double().cpu().numpy()
    log_prior = -float((best.mass.width[0, gaussian] * math.tau**0.5).log().sum()) - (log_halo_volume or 0)

    def log_density(point: Tensor) -> float:
        solution = replace(best, parameters=best.parameters.index_copy(1, free, point[None]))
        if not torch.equal(best.mass.confined(solution.parameters), solution.parameters):
            return -math.inf
        offset = solution.offset[0]
        return float(solution.log_posterior + (offset.square().sum() - offset[gaussian].square().sum()) / 2)

    def batch(points: np.ndarray) -> np.ndarray:
        rows, name = best.parameters.new_tensor(points).unbind(), hashlib.sha256(points.tobytes()).hexdigest()[:24]
        return cache(name, lambda: {"values": np.array(map_chunks(log_density, rows, rows[0].device))})["values"]

    sampler = Sampler(
        lambda cube: middle + (cube - 0.5) @ axes.T,
        batch,
        len(middle),
        n_live=live_points,
        n_networks=0,
        vectorized=True,
        seed=seed,
    )
    sampler.run(f_live=0.05, n_eff=live_points, discard_exploration=True)
    points, log_weight, _ = sampler.posterior()
    mean = np.exp(log_weight) @ points
    moments = np.stack([mean, np.sqrt(np.exp(log_weight) @ (points - mean) ** 2)])
    return sampler.log_z + np.linalg.slogdet(axes)[1] + log_prior, sampler.n_eff**-0.5, moments


def _posterior_axes(best: Solution, free: Tensor) -> np.ndarray:
    """Columns of 1σ. The Gauss–Newton ones are stretched to where the posterior has really fallen by that much."""
    values, vectors = torch.linalg.eigh(best.tight.curvature[0][free][:, free])
    axes = (best.mass.width[0, free, None] * vectors / values.sqrt()).float()
    for axis in axes.mT.unbind():
        ends = (replace(best, parameters=best.parameters.index_add(1, free, side * axis[None])) for side in (-2, 2))
        fall = sum(float(best.log_posterior - end.log_posterior) for end in ends) / 4
        axis.div_(np.clip(fall, 0.1, 1) ** 0.5)
    return axes.double().cpu().numpy()

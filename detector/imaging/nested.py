"""The marginal evidence by nested sampling (Vegetti et al., Eq. 10), in a box about the optimum."""

import hashlib
import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from detector.imaging.evidence import Solution
from detector.imaging.search import Comparison
from detector.imaging.smooth import remeshed
from simlens.runtime.devices import map_chunks
from simlens.runtime.shards import Arrays

Cache = Callable[[str, Callable[[], Arrays]], Arrays]
"""Gives what was stored under a name, or else computes and stores it."""
_NODES, _HALF_WIDTH = 500, 5.0
"""Of the fixed mesh, and of the box in posterior σ."""


@dataclass(frozen=True)
class Sampled:
    """A candidate's evidence by both methods, on one mesh."""

    delta_log_evidence: float
    error: float
    laplace: float
    halo: np.ndarray
    """[2, 3] posterior mean and standard deviation of log mass, x and y."""


def confirm(candidate: Comparison, live_points: int, seed: int, cache: Cache) -> Sampled:
    """Sample the smooth and the clumpy model. A repeat replays the batches that `cache` holds."""
    clumpy = remeshed(candidate.clumpy, nodes=min(_NODES, candidate.clumpy.plane.mesh.nodes)).optimised()
    pair = Comparison(replace(candidate.smooth, plane=clumpy.plane).optimised(), clumpy, candidate.area)
    smooth_evidence, smooth_error, _ = _integrate(pair.smooth, None, live_points, seed, cache)
    evidence, error, moments = _integrate(clumpy, pair.log_prior_volume, live_points, seed, cache)
    return Sampled(
        evidence - smooth_evidence, math.hypot(error, smooth_error), pair.delta_log_evidence, moments[:, -4:-1]
    )


def _integrate(
    best: Solution, log_halo_volume: float | None, live_points: int, seed: int, cache: Cache
) -> tuple[float, float, np.ndarray]:
    """ln E, its error, and the mean and spread of the parameters and ln λ. The prior on ln λ is left unnormalised."""
    from nautilus import Sampler

    count = len(best.parameters) - (0 if log_halo_volume is None else 3)
    axes = 2 * _HALF_WIDTH * _posterior_axes(best)
    middle = np.append(best.parameters.cpu().numpy(), best.log_strength)
    log_prior = -float((best.mass.width[:count] * math.tau**0.5).log().sum()) - (log_halo_volume or 0)

    def log_density(point: Tensor) -> float:
        if not torch.equal(best.mass.confined(point[:-1]), point[:-1]):
            return -math.inf
        solution = replace(best, parameters=point[:-1], log_strength=float(point[-1]))
        return solution.log_evidence - float(solution.offset[:count].square().sum()) / 2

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


def _posterior_axes(best: Solution) -> np.ndarray:
    """[K + 1, K + 1]: columns of 1σ. The Gauss–Newton ones are corrected by differences of the true gradient."""
    values, vectors = torch.linalg.eigh(best.projection.curvature[0])
    rough = vectors / values.sqrt()
    curvature = torch.stack([(best.moved(-step).uphill - best.moved(step).uphill) @ rough / 2 for step in rough.mT])
    values, vectors = torch.linalg.eigh((curvature + curvature.mT) / 2)
    axes = best.mass.width[:, None] * (rough @ vectors / values.clamp(min=0.1).sqrt())
    bend = 2 * best.log_evidence - sum(best.log_evidence_at(best.log_strength + step) for step in (-0.3, 0.3))
    return torch.block_diag(axes, axes.new_tensor([[0.3 / math.sqrt(bend)]])).cpu().numpy()

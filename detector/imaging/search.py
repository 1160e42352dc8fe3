"""The blind search for a subhalo, and the marginal evidence for it (Vegetti et al., §4.3–4.4)."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from detector.imaging.evidence import Solution
from detector.imaging.mass import KINDS, LOG_MASS_PRIORS
from detector.imaging.scan import LOG_MASSES, THRESHOLD, Scan, near_neighbour
from detector.imaging.smooth import remeshed
from simlens.subhaloes import HaloSettings

WORTH_CHECKING = 15.0
"""A weaker candidate, in Δln E, is left as first fitted."""
_CANDIDATES, _APART = {"pseudo_jaffe": 3, "nfw": 1}, 0.4
_LIKE = {"pseudo_jaffe": 9.5, "nfw": 10.3}
"""Log masses that have about the same effect."""


@dataclass(frozen=True)
class Comparison:
    """A smooth and a clumpy model of the same data."""

    smooth: Solution
    clumpy: Solution
    area: float
    """That was searched, in pixels."""

    @property
    def kind(self) -> HaloSettings:
        return self.clumpy.mass.haloes[-1]

    @property
    def halo(self) -> Tensor:
        """log mass, x and y."""
        return self.clumpy.parameters[-3:]

    @property
    def log_mass_error(self) -> float:
        return float(self.clumpy.projection.covariance[0, -3, -3].sqrt() * self.clumpy.mass.width[-3])

    @property
    def log_prior_volume(self) -> float:
        return math.log(np.ptp(LOG_MASS_PRIORS[self.kind.profile]) * self.area)

    @property
    def delta_log_evidence(self) -> float:
        """In Laplace's approximation, under the subhalo's uniform prior."""
        clumpy = self.clumpy
        gaussian = float(clumpy.offset[-3:].square().sum() / 2 + (clumpy.mass.width[-3:] * math.tau**0.5).log().sum())
        return _laplace(clumpy) + min(0.0, gaussian - self.log_prior_volume) - _laplace(self.smooth)

    @property
    def is_near_neighbour(self) -> bool:
        return bool(near_neighbour(self.clumpy, *self.halo[1:, None].cpu().numpy()).item())

    @property
    def is_dark_detection(self) -> bool:
        return self.delta_log_evidence >= THRESHOLD and not self.is_near_neighbour

    def with_multipoles(self, largest: float) -> "Comparison":
        pairs = ((one, *one.mass.with_multipoles(largest, one.parameters)) for one in (self.smooth, self.clumpy))
        smooth, clumpy = (replace(one, mass=mass, parameters=values).optimised() for one, mass, values in pairs)
        return Comparison(smooth, clumpy, self.area)


def search(smooth: Solution, scans: Sequence[Scan]) -> dict[str, Comparison]:
    """The best subhalo of each scan's profile. If any is worth checking, all are fits to that one.

    Fits start in the scanned region, but are free to end near a neighbour, so that they can be flagged.
    """
    searched = ~np.isnan(scans[0].found[0])
    allowed = searched | near_neighbour(smooth, *smooth.cutout.grid)
    places, results = smooth.parameters.new_tensor(np.stack(smooth.cutout.grid, -1)[allowed]), {}

    def fitted(lens: Solution, profile: str, start: Tensor) -> Solution:
        mass = smooth.mass.with_halo(KINDS[profile], start, places)
        parameters = mass.confined(torch.cat([lens.parameters[: len(smooth.parameters)], start]))
        return replace(lens, mass=mass, parameters=parameters).optimised()

    for scan in scans:
        rivals = (
            Comparison(smooth, fitted(smooth, scan.profile, start), searched.sum()) for start in _starts(smooth, scan)
        )
        results[scan.profile] = max(rivals, key=lambda one: (one.is_dark_detection, one.delta_log_evidence))
    best = max(results.values(), key=lambda one: (one.is_dark_detection, one.delta_log_evidence))
    if best.delta_log_evidence < WORTH_CHECKING:
        return results
    best = _fair(best)
    for profile in results:
        start = best.halo + best.halo.new_tensor([_LIKE[profile] - _LIKE[best.kind.profile], 0, 0])
        results[profile] = (
            best if profile == best.kind.profile else replace(best, clumpy=fitted(best.clumpy, profile, start))
        )
    return results


def _starts(smooth: Solution, scan: Scan) -> list[Tensor]:
    """The best place of the scan, and any others apart from it that are nearly as promising."""
    factor = (scan.found / scan.expected).clip(0.3, 2.5)
    gain = factor * scan.expected * (scan.found - factor * scan.expected / 2)
    gain, (x, y), starts = np.where(np.isnan(gain), -np.inf, gain), smooth.cutout.grid, list[Tensor]()
    least = max(WORTH_CHECKING, 0.6 * gain.max())
    while not starts or (gain.max() > least and len(starts) < _CANDIDATES[scan.profile]):
        mass, *pixel = best = np.unravel_index(gain.argmax(), gain.shape)
        place = x[*pixel], y[*pixel]
        starts.append(smooth.parameters.new_tensor([LOG_MASSES[scan.profile][mass] + np.log10(factor[best]), *place]))
        gain[:, np.hypot(x - place[0], y - place[1]) * smooth.cutout.pixel_scale < _APART] = -np.inf
    return starts


def _fair(first: Comparison) -> Comparison:
    """Give each model the other's mesh and lens too, so that neither wins by its mesh or by a false minimum."""
    clumpy = remeshed(first.clumpy).optimised()
    lenses = first.smooth.parameters, clumpy.parameters[:-3]
    smooth = [replace(first.smooth, plane=clumpy.plane, parameters=lens).optimised() for lens in lenses]
    best = (
        max(group, key=lambda one: one.log_posterior) for group in ([first.smooth, *smooth], [first.clumpy, clumpy])
    )
    return replace(first, smooth=next(best), clumpy=next(best))


def _laplace(solution: Solution) -> float:
    return solution.log_posterior - float(solution.projection.curvature[0].logdet()) / 2

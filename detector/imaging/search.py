"""The blind search for a subhalo, and the marginal evidence for it (Vegetti et al., §4.3–4.4)."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from detector.fit import macro
from detector.imaging.cutout import Cutout
from detector.imaging.evidence import Solution
from detector.imaging.mass import HALO, HOST, LOG_MASS, LOG_MASS_PRIORS, PLACE
from detector.imaging.multistart import clumpy_multistart
from detector.imaging.scan import LOG_MASSES, THRESHOLD, Scan, near_neighbour
from detector.imaging.smooth import remeshed

WORTH_CHECKING = 15.0
"""A weaker candidate, in Δln E, is left as first fitted."""
ODD_LENS = 15.0
"""A smooth lens with this χ² under its prior may be bent about a heavy subhalo."""
_BENT = 2.0
"""Prior widths between the smooth lenses with and without a subhalo, beyond which they are different solutions."""
_MULTISTART_NODES = 300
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
    def profile(self) -> str:
        return self.clumpy.mass.haloes[-1]

    @property
    def halo(self) -> Tensor:
        """log mass, x and y."""
        return self.clumpy.parameters[HALO]

    @property
    def log_mass_error(self) -> float:
        return float(self.clumpy.projection.covariance[0, LOG_MASS, LOG_MASS].sqrt() * self.clumpy.mass.width[LOG_MASS])

    @property
    def log_prior_volume(self) -> float:
        return math.log(np.ptp(LOG_MASS_PRIORS[self.profile]) * self.area)

    @property
    def delta_log_evidence(self) -> float:
        """In Laplace's approximation, under the subhalo's uniform prior."""
        clumpy = self.clumpy
        gaussian = float(clumpy.offset[HALO].square().sum() / 2 + (clumpy.mass.width[HALO] * math.tau**0.5).log().sum())
        return _laplace(clumpy) + min(0.0, gaussian - self.log_prior_volume) - _laplace(self.smooth)

    @property
    def is_near_neighbour(self) -> bool:
        return bool(near_neighbour(self.clumpy, *self.halo[PLACE, None].cpu().numpy()).item())

    @property
    def is_dark_detection(self) -> bool:
        return self.delta_log_evidence >= THRESHOLD and not self.is_near_neighbour

    @property
    def is_bent(self) -> bool:
        """Whether the smooth model has been bent out of shape to imitate the subhalo."""
        return bool((self.smooth.offset[macro.MAIN] - self.clumpy.offset[macro.MAIN]).norm() > _BENT)

    def host(self, cutout: Cutout | None = None, nodes: int | None = None) -> Solution:
        """The model that potential corrections start from, refitted if another `cutout` or mesh is given.

        No linear step leads from a bent lens to the subhalo. They then start from the clumpy model, with its halo
        turned into a correction.
        """
        model = self.clumpy if self.is_bent else self.smooth
        if cutout or nodes:
            model = remeshed(model, cutout, nodes).optimised()
        if not self.is_bent:
            return model
        cells = model.cutout.cells
        shifts = -model.mass.deflection(self.profile, self.halo[None], cells.x[0], cells.y[0])[0]
        return replace(model, mass=self.smooth.mass, parameters=model.parameters[HOST], shifts=shifts)

    def with_multipoles(self, largest: float) -> "Comparison":
        smooth, clumpy = (one.with_multipoles(largest).optimised() for one in (self.smooth, self.clumpy))
        return Comparison(smooth, clumpy, self.area)


def search(smooth: Solution, scans: Sequence[Scan], convergence: np.ndarray) -> dict[str, Comparison]:
    """The best subhalo of each scan's profile. If any is worth checking, all are fits to that one.

    Fits start in the scanned region, from the scans and from the `convergence` of the potential corrections,
    but are free to end near a neighbour, so that they can be flagged.
    """
    searched = ~np.isnan(scans[0].found[0])
    allowed = searched | near_neighbour(smooth, *smooth.cutout.grid)
    places, results = smooth.parameters.new_tensor(np.stack(smooth.cutout.grid, -1)[allowed]), {}

    def clumpy(lens: Solution, profile: str, start: Tensor) -> Solution:
        mass = smooth.mass.with_halo(profile, start, places)
        parameters = mass.confined(torch.cat([lens.parameters[: len(smooth.parameters)], start]))
        return replace(lens, mass=mass, parameters=parameters)

    def refined(finalist: Tensor) -> Solution:
        lens = replace(smooth, parameters=torch.cat([finalist[macro.MAIN], smooth.parameters[macro.EXTRA]]))
        return remeshed(clumpy(lens, "pseudo_jaffe", finalist[HALO]), nodes=_MULTISTART_NODES).optimised()

    def best_of(fits: Iterable[Solution]) -> Comparison:
        rivals = (Comparison(smooth, fit, searched.sum()) for fit in fits)
        return max(rivals, key=lambda one: (one.is_dark_detection, one.delta_log_evidence))

    for scan in scans:
        starts = _starts(smooth, scan) + ([_lead(smooth, scan, convergence)] if scan.profile == "pseudo_jaffe" else [])
        results[scan.profile] = best_of(clumpy(smooth, scan.profile, start).optimised() for start in starts)
    best = best_of(one.clumpy for one in results.values())
    if best.delta_log_evidence > WORTH_CHECKING or smooth.prior_chi_squared > ODD_LENS:
        rival = best_of(map(refined, clumpy_multistart(smooth))).clumpy
        best = best_of([best.clumpy, remeshed(rival, nodes=smooth.plane.mesh.nodes).optimised()])
    if best.delta_log_evidence < WORTH_CHECKING:
        return results
    best = _fair(best)
    for profile in results.keys() - {best.profile}:
        start = best.halo + best.halo.new_tensor([_LIKE[profile] - _LIKE[best.profile], 0, 0])
        results[profile] = replace(best, clumpy=clumpy(best.clumpy, profile, start).optimised())
    return results | {best.profile: best}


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


def _lead(smooth: Solution, scan: Scan, convergence: np.ndarray) -> Tensor:
    """The peak of the potential corrections. They still see a halo whose linear signal the source has absorbed."""
    pixel = np.unravel_index(np.where(np.isnan(scan.found[0]), -np.inf, convergence).argmax(), convergence.shape)
    log_mass = min(scan.lightest(smooth.cutout.pixel_scale)[pixel], 10.2)
    return smooth.parameters.new_tensor([log_mass, *(axis[pixel] for axis in smooth.cutout.grid)])


def _fair(first: Comparison) -> Comparison:
    """Give each model the other's mesh and lens too, so that neither wins by its mesh or by a false minimum."""
    clumpy = remeshed(first.clumpy).optimised()
    lenses = first.smooth.parameters, clumpy.parameters[HOST]
    smooth = [replace(first.smooth, plane=clumpy.plane, parameters=lens).optimised() for lens in lenses]
    best = (
        max(group, key=lambda one: one.log_posterior) for group in ([first.smooth, *smooth], [first.clumpy, clumpy])
    )
    return replace(first, smooth=next(best), clumpy=next(best))


def _laplace(solution: Solution) -> float:
    return solution.log_posterior - float(solution.projection.curvature[0].logdet()) / 2

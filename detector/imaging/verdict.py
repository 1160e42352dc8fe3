"""Whether the best subhalo of a search is a detection (Vegetti et al., §5.2), and what it weighs."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from detector.fit import macro, status
from detector.fit.mass import LAST, PLACE, STRENGTH
from detector.fit.model import Model
from detector.fit.refinement import refitted
from detector.fit.view import View
from detector.imaging.corrections import Corrections
from detector.imaging.mass import KINDS
from detector.imaging.models import FittedLens
from detector.imaging.nested import Sampled
from detector.imaging.scan import THRESHOLD
from detector.imaging.search import ODD_LENS, WORTH_CHECKING, Comparison, without_halo
from simlens.dark_matter.subhaloes import radii

Sampler = Callable[[Comparison], Sampled]
_CLEAR_CLUMP, _SAME_PLACE, _SAME_MASS = 2.0, 0.5, 4.0
"""σ, arcsec, and a factor."""
_MULTIPOLES = 0.01


@dataclass(frozen=True)
class FittedHalo:
    """The best subhalo of one profile."""

    profile: str
    delta_log_evidence: float
    """For the model with it over the smooth one."""
    log_mass: float
    """log10 of the pseudo-Jaffe total mass, or of the NFW M_max, in M☉."""
    log_mass_error: float
    position: np.ndarray
    """Arcsec from the middle of the image."""
    offset: np.ndarray
    """Arcsec from the lens."""

    @classmethod
    def of(cls, halo: Comparison, others: Sequence[Model] = ()) -> "FittedHalo":
        """Mass and place are means over the fits `others`, if there are any: see `variants`.

        On real data those choices move the mass by more than the noise does, so their scatter joins the error.
        """
        values = np.concatenate([fit.parameters.cpu().numpy() for fit in others or [halo.clumpy]]).astype(float)
        position, centre = (values[:, part].mean(0) * halo.clumpy.pixel_scale for part in (PLACE, macro.CENTRE))
        log_mass, error = values[:, STRENGTH].mean(), math.hypot(halo.log_mass_error, values[:, STRENGTH].std())
        return cls(halo.profile, halo.delta_log_evidence, float(log_mass), error, position, position - centre)


def variants(clumpy: Model, blind: View) -> list[Model]:
    """The fit again with half the source's nodes, with a turned PSF, and with two other fits of the lens galaxy."""
    (view,), nodes = clumpy.with_arcs(), max(30, clumpy.solution.lensed[0].prior.nodes // 2)
    coarser = clumpy.recut(clumpy.views, replace(clumpy.detail, nodes=nodes), same_cells=True)
    turned = replace(view, band=view.band.with_psf(np.rot90(view.band.psf)))
    first = replace(view, band=replace(view.band, foreground=blind.band.foreground))
    return [
        one.adapted().optimised(3)
        for one in (coarser, *(clumpy.recut([one]) for one in (turned, first, refitted(view))))
    ]


def _as_correction(best: Comparison, clumpy: Model) -> Model:
    """`clumpy` with its halo turned into a potential correction. No linear step from a smooth fit would reach it."""
    host = without_halo(clumpy)
    (layer,) = host.solution.layers
    shifts = -best.kind.deflection(clumpy.parameters[:, LAST], layer.cells.x, layer.cells.y)
    return replace(host, solution=replace(host.solution, layers=(replace(layer, shifts=shifts),)))


@dataclass(frozen=True)
class Candidate:
    """The best subhalo in an image, whether or not it is a detection."""

    pseudo_jaffe: FittedHalo
    nfw: FittedHalo
    failed_criteria: str
    """Their names, with spaces between. A detection has none."""
    near_neighbour: bool
    host: FittedLens
    """The lens and source that were fitted together with the best halo."""
    in_host: np.ndarray
    """That halo's mass, radius, x and y in the same fit, as `simlens.Subhaloes` takes them."""
    is_bent: bool
    """Whether the smooth model is far from `host`, having been bent to imitate the halo."""
    convergence: np.ndarray
    """A picture of the potential corrections."""
    delta_log_evidence_multipoles: float
    """With multipoles of at least 1%."""
    correction_sigma: float
    sampled: Sampled | None = None
    delta_log_evidence_free: float = math.nan
    """With the PSF, the multipoles and the twist that the evidence asks for."""

    @property
    def best(self) -> FittedHalo:
        """The halo of the profile that the evidence prefers."""
        return max(self.pseudo_jaffe, self.nfw, key=lambda halo: halo.delta_log_evidence)


def judge(
    searches: dict[str, Comparison],
    blind: View,
    searched: np.ndarray,
    convergence: np.ndarray,
    sample: Sampler | None,
) -> tuple[Candidate, str | None]:
    """The candidate under every criterion but that of the other bands, and any fault of the model with it.

    `blind` has the lens galaxy as it was fitted without a model of the arcs.
    """
    best = max(searches["pseudo_jaffe"], searches["nfw"], key=lambda one: one.delta_log_evidence)
    is_strong, scale, multipoles = best.delta_log_evidence >= THRESHOLD, best.clumpy.pixel_scale, best.config.multipoles
    free = best.freed() if is_strong else best
    others = variants(free.clumpy, blind) if is_strong else []
    passed, correction_sigma, sampled = {"evidence": is_strong}, math.nan, None
    with_multipoles = best.delta_log_evidence if multipoles >= _MULTIPOLES else math.nan
    if multipoles < _MULTIPOLES and best.delta_log_evidence > WORTH_CHECKING:
        with_multipoles = best.with_multipoles(_MULTIPOLES).delta_log_evidence
    if is_strong:
        clumps = [
            Corrections.over(_as_correction(best, one), searched).clump(best) for one in (best.clumpy, *others[:-1])
        ]
        correction_sigma = float(min(clump.significance.min() for clump in clumps))
        passed["shape"] = free.delta_log_evidence >= WORTH_CHECKING
        passed["corrections"] = correction_sigma > _CLEAR_CLUMP
        passed["consistency"] = (
            clumps[0].distance[1] < _SAME_PLACE and 1 / _SAME_MASS < clumps[0].mass_ratio[1] < _SAME_MASS
        )
        passed["neighbour"] = not best.is_near_neighbour
    halo = best.halo.cpu().numpy().astype(float)
    if is_strong and sample:
        sampled = sample(best)
        log_factor, *shift = sampled.halo[0] - halo
        passed["evidence"] = sampled.delta_log_evidence >= THRESHOLD
        passed["consistency"] &= abs(log_factor) < math.log10(_SAME_MASS) and np.hypot(*shift) * scale < _SAME_PLACE

    mass, is_bent = 10 ** halo[STRENGTH], is_strong and best.is_bent
    haloes = {
        name: FittedHalo.of(one, [free.clumpy, *others] if is_strong and one is best else ())
        for name, one in searches.items()
    }
    candidate = Candidate(
        pseudo_jaffe=haloes["pseudo_jaffe"],
        nfw=haloes["nfw"],
        failed_criteria=" ".join(name for name, held in passed.items() if not held),
        near_neighbour=best.is_near_neighbour,
        host=FittedLens.of(best.clumpy, best.config),
        in_host=np.array([mass, radii(mass, best.kind.host, KINDS[best.profile]), *halo[PLACE] * scale]),
        is_bent=is_bent,
        convergence=convergence,
        delta_log_evidence_multipoles=with_multipoles,
        correction_sigma=correction_sigma,
        sampled=sampled,
        delta_log_evidence_free=free.delta_log_evidence if is_strong else math.nan,
    )
    is_odd = is_bent and status.prior_chi_squared(best.clumpy) > ODD_LENS
    return candidate, status.fault_of(best.clumpy) or ("poor_fit" if is_odd else None)

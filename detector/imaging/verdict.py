"""Whether the best subhalo of a search is a detection (Vegetti et al., §5.2), and what it weighs."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from detector.fit import macro
from detector.imaging.corrections import Corrections
from detector.imaging.cutout import Cutout
from detector.imaging.mass import KINDS, LOG_MASS, PLACE
from detector.imaging.models import FittedLens
from detector.imaging.nested import Sampled
from detector.imaging.scan import THRESHOLD
from detector.imaging.search import ODD_LENS, WORTH_CHECKING, Comparison
from detector.imaging.smooth import remeshed
from simlens.dark_matter.subhaloes import radii

POOR_FIT = 1.6
"""χ² per cell."""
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
    def of(cls, halo: Comparison, first: Cutout | None = None) -> "FittedHalo":
        """Given `first`, mass and place are means over refits with other meshes, lens galaxies and PSF.

        On real data those choices move the mass by more than the noise does, so their scatter joins the error.
        """
        fits, cutout = [halo.clumpy], halo.clumpy.cutout
        if first:
            cutouts = cutout, cutout.with_turned_psf(), first, cutout.refitted(halo.clumpy.arcs)
            fits += [remeshed(halo.clumpy, one).optimised() for one in cutouts]
        values = np.stack([fit.parameters.cpu().numpy() for fit in fits])
        position, centre = (values[:, part].mean(0) * cutout.pixel_scale for part in (PLACE, macro.CENTRE))
        log_mass, error = values[:, LOG_MASS].mean(), math.hypot(halo.log_mass_error, values[:, LOG_MASS].std())
        return cls(halo.profile, halo.delta_log_evidence, float(log_mass), error, position, position - centre)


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

    @property
    def best(self) -> FittedHalo:
        """The halo of the profile that the evidence prefers."""
        return max(self.pseudo_jaffe, self.nfw, key=lambda halo: halo.delta_log_evidence)


def judge(
    searches: dict[str, Comparison],
    first: Cutout,
    searched: np.ndarray,
    convergence: np.ndarray,
    multipoles: float,
    sample: Callable[[Comparison], Sampled] | None,
) -> tuple[Candidate, str | None]:
    """The candidate under every criterion but that of the other bands, and any fault of the final model.

    `first` has the lens galaxy as it was fitted blind, and `multipoles` are those that the models allowed.
    """
    best = max(searches["pseudo_jaffe"], searches["nfw"], key=lambda one: one.delta_log_evidence)
    is_strong, scale = best.delta_log_evidence >= THRESHOLD, first.pixel_scale
    passed, correction_sigma, sampled = {"evidence": is_strong}, math.nan, None
    with_multipoles = best.delta_log_evidence if multipoles >= _MULTIPOLES else math.nan
    if multipoles < _MULTIPOLES and best.delta_log_evidence > WORTH_CHECKING:
        with_multipoles = best.with_multipoles(_MULTIPOLES).delta_log_evidence
    if is_strong:
        plane, corrections = best.smooth.plane, Corrections.over(best.smooth, searched)
        coarser, turned = best.host(nodes=plane.mesh.nodes // 2), best.host(plane.cutout.with_turned_psf())
        clumps = [
            replace(corrections, smooth=one).clump(best) for one in (best.host(), coarser, turned, best.host(first))
        ]
        correction_sigma = float(min(clump.significance.min() for clump in clumps))
        passed["corrections"] = correction_sigma > _CLEAR_CLUMP
        passed["consistency"] = (
            clumps[0].distance[1] < _SAME_PLACE and 1 / _SAME_MASS < clumps[0].mass_ratio[1] < _SAME_MASS
        )
        passed["neighbour"] = not best.is_near_neighbour
    halo = best.halo.cpu().numpy()
    if is_strong and sample:
        sampled = sample(best)
        log_factor, *shift = sampled.halo[0] - halo
        passed["evidence"] = sampled.delta_log_evidence >= THRESHOLD
        passed["consistency"] &= abs(log_factor) < math.log10(_SAME_MASS) and np.hypot(*shift) * scale < _SAME_PLACE

    mass, is_bent = 10 ** halo[LOG_MASS], is_strong and best.is_bent
    haloes = {name: FittedHalo.of(one, first if is_strong and one is best else None) for name, one in searches.items()}
    candidate = Candidate(
        pseudo_jaffe=haloes["pseudo_jaffe"],
        nfw=haloes["nfw"],
        failed_criteria=" ".join(name for name, held in passed.items() if not held),
        near_neighbour=best.is_near_neighbour,
        host=FittedLens.of(best.clumpy),
        in_host=np.array([mass, radii(mass, best.clumpy.mass.host, KINDS[best.profile]), *halo[PLACE] * scale]),
        is_bent=is_bent,
        convergence=convergence,
        delta_log_evidence_multipoles=with_multipoles,
        correction_sigma=correction_sigma,
        sampled=sampled,
    )
    final = best.clumpy if is_strong else best.smooth
    faults = {
        "slope_at_limit": final.slope_at_limit,
        "poor_fit": final.misfit > POOR_FIT or (is_bent and final.prior_chi_squared > ODD_LENS),
    }
    return candidate, next((name for name, fault in faults.items() if fault), None)

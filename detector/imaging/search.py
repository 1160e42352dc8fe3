"""The blind search for a subhalo, and the marginal evidence for it (Vegetti et al., §4.3–4.4)."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor

from detector.fit import freedoms, macro, status
from detector.fit.hypotheses import PATIENCE
from detector.fit.mass import BEFORE_LAST, LAST, PLACE, STRENGTH
from detector.fit.model import Model
from detector.fit.refinement import freed, refitted, tolerant
from detector.fit.settings import ModelSettings
from detector.imaging.heavy_haloes import heavy_halo_fit
from detector.imaging.mass import LOG_MASS_PRIORS, Halo
from detector.imaging.scan import LOG_MASSES, THRESHOLD, Scan, near_neighbour

WORTH_CHECKING = 15.0
"""A weaker candidate, in Δln E, is left as first fitted."""
_PROMISING, _TURNS = 4.0, 5
"""The gain in log evidence for which a search goes on, and how often a fit may."""
ODD_LENS = 15.0
"""A smooth lens with this χ² under its prior may be bent about a heavy subhalo."""
_BENT = 2.0
"""Prior widths between the smooth lenses with and without a subhalo, beyond which they are different solutions."""
_CANDIDATES, _APART = {"pseudo_jaffe": 3, "nfw": 1}, 0.4
_SAME_LOG_MASS = 0.015
_LIKE = {"pseudo_jaffe": 9.5, "nfw": 10.3}
"""Log masses that have about the same effect."""


@dataclass(frozen=True)
class Comparison:
    """A smooth and a clumpy model of the same data."""

    smooth: Model
    clumpy: Model
    area: float
    """That was searched, in pixels."""
    config: ModelSettings
    fitted_psf: np.ndarray | None = None
    """The modeller's, where that is not the stated one, which these models have."""

    @property
    def kind(self) -> Halo:
        kind = self.clumpy.mass.clumps[-1]
        assert isinstance(kind, Halo)
        return kind

    @property
    def profile(self) -> str:
        return self.kind.profile

    @property
    def halo(self) -> Tensor:
        """log mass, x and y."""
        return self.clumpy.parameters[0, LAST]

    @property
    def log_mass_error(self) -> float:
        index = self.clumpy.parameters.shape[1] + STRENGTH
        return float(self.clumpy.solution.tight.covariance[0, index, index].sqrt() * self.clumpy.mass.width[0, index])

    @property
    def log_prior_volume(self) -> float:
        return math.log(np.ptp(LOG_MASS_PRIORS[self.profile]) * self.area)

    @property
    def delta_log_evidence(self) -> float:
        """In Laplace's approximation, under the subhalo's uniform prior."""
        offset, width = self.clumpy.solution.offset[0, LAST], self.clumpy.mass.width[0, LAST]
        gaussian = float(offset.square().sum() / 2 + (width * math.tau**0.5).log().sum())
        clumpy, smooth = (log_evidence(one, self.config) for one in (self.clumpy, self.smooth))
        return clumpy + min(0.0, gaussian - self.log_prior_volume) - smooth

    @property
    def is_near_neighbour(self) -> bool:
        return bool(near_neighbour(self.clumpy, np.array(complex(*self.halo[PLACE].tolist()))))

    @property
    def is_dark_detection(self) -> bool:
        return self.delta_log_evidence >= THRESHOLD and not self.is_near_neighbour

    @property
    def is_bent(self) -> bool:
        """Whether the smooth model has been bent out of shape to imitate the subhalo."""
        smooth, clumpy = (one.solution.offset[0, macro.MAIN] for one in (self.smooth, self.clumpy))
        return bool((smooth - clumpy).norm() > _BENT)

    def freed(self) -> "Comparison":
        """With both models given the PSF, the multipoles and the twist that the evidence asks for.

        They get no ripples, which are mass on the scale of a subhalo by another name.
        """
        smooth, clumpy = self.smooth, self.clumpy
        if self.fitted_psf is not None:
            clumpy = clumpy.recut([replace(view, band=view.band.with_psf(self.fitted_psf)) for view in clumpy.views])
            smooth, clumpy = (one.adapted().optimised(2) for one in (on_data_of(clumpy, smooth), clumpy))
        smooth, clumpy = (freed(one, self.config, False).adapted().optimised(3) for one in (smooth, clumpy))
        return replace(self, smooth=smooth, clumpy=clumpy)

    def with_multipoles(self, largest: float) -> "Comparison":
        """With both models free to have multipoles up to `largest`."""
        config, widths = replace(self.config, multipoles=largest), freedoms.least_widths(largest)
        smooth, clumpy = (freedoms.with_widths(one, widths).optimised() for one in (self.smooth, self.clumpy))
        return Comparison(smooth, clumpy, self.area, config)


def log_evidence(model: Model, config: ModelSettings) -> float:
    """Less the cost of the freedom that it has been given."""
    return float(model.solution.log_evidence) - freedoms.cost_of(model, config.multipoles)


def without_halo(clumpy: Model) -> Model:
    return clumpy.at(clumpy.mass.without_clump(), clumpy.parameters[:, BEFORE_LAST])


def on_data_of(other: Model, model: Model) -> Model:
    """`model` with the views and the cells of the `other`, so that their evidences can be compared."""
    cells = [layer.cells for layer in other.solution.layers]
    return Model.laid(other.views, model.mass, model.parameters, other.detail, cells, model.sources)


def plain(model: Model, config: ModelSettings) -> Model:
    """With the least freedom in its lens, and a source prior that has not adapted to any one place.

    The best smooth model spends both on hiding a subhalo, so a search starts from this one.
    """
    stiff = freedoms.with_widths(model, freedoms.least_widths(config.multipoles)).optimised(2)
    return stiff.afresh().adapted(2, PATIENCE).optimised(3)


def settled(model: Model) -> Model:
    """With the source prior that its own evidence asks for."""
    return model.adapted().optimised(4).adapted().optimised(6)


def search(
    smooth: Model,
    start: Model,
    haloes: Mapping[str, Halo],
    scans: Mapping[str, Scan],
    convergence: np.ndarray,
    config: ModelSettings,
) -> dict[str, Comparison]:
    """The best subhalo of each profile. If any is worth checking, all are fits to that one.

    Fits begin from the `plain` model `start`, at the peaks of its `scans` and of the `convergence` of its potential
    corrections. They are free to end near a neighbour, so that they can be flagged.
    """
    area, results = float((~np.isnan(scans["nfw"].found[0])).sum()), {}

    def best_of(fits: Iterable[Model]) -> Comparison:
        rivals = (Comparison(start, fit, area, config) for fit in fits)
        return max(rivals, key=lambda one: (one.is_dark_detection, one.delta_log_evidence))

    for profile, scan in scans.items():
        starts = _starts(start, scan) + ([_lead(start, scan, convergence)] if profile == "pseudo_jaffe" else [])
        results[profile] = best_of(haloes[profile].put_in(start, one).optimised(4) for one in starts)
    best = best_of(one.clumpy for one in results.values())
    is_strained = status.prior_chi_squared(smooth) > ODD_LENS or smooth.views[0].tolerance > 0
    if best.delta_log_evidence > _PROMISING or is_strained:
        best = best_of(map(_climbed, (best.clumpy, heavy_halo_fit(start, haloes["pseudo_jaffe"]))))
    if best.delta_log_evidence < WORTH_CHECKING:
        return results
    best = _fair(best)
    for profile in results.keys() - {best.profile}:
        halo = best.halo + best.halo.new_tensor([_LIKE[profile] - _LIKE[best.profile], 0, 0])
        other = haloes[profile].put_in(without_halo(best.clumpy), halo).optimised(4)
        for _ in range(_TURNS):
            other, before = other.adapted().optimised(), other
            if abs(other.parameters[0, STRENGTH] - before.parameters[0, STRENGTH]) < _SAME_LOG_MASS:
                break
        results[profile] = replace(best, clumpy=other)
    return results | {best.profile: best}


def _climbed(clumpy: Model) -> Model:
    """A source prior that was learned without the halo holds it back, so the two take turns while that pays."""
    for _ in range(_TURNS):
        clumpy, before = clumpy.adapted(1, PATIENCE).optimised(4), clumpy
        if not clumpy.solution.log_posterior > before.solution.log_posterior + _PROMISING:
            break
    return clumpy


def _starts(smooth: Model, scan: Scan) -> list[Tensor]:
    """The best place of the scan, and any others apart from it that are nearly as promising."""
    factor = (scan.found / scan.expected).clip(0.3, 2.5)
    gain = factor * scan.expected * (scan.found - factor * scan.expected / 2)
    gain, view, starts = np.where(np.isnan(gain), -np.inf, gain), smooth.views[0], list[Tensor]()
    least = max(WORTH_CHECKING / 2, 0.6 * gain.max())
    while not starts or (gain.max() > least and len(starts) < _CANDIDATES[scan.profile]):
        mass, *pixel = best = np.unravel_index(gain.argmax(), gain.shape)
        place = view.grid[*pixel]
        starts.append(view.tensor([LOG_MASSES[scan.profile][mass] + np.log10(factor[best]), place.real, place.imag]))
        gain[:, abs(view.grid - place) * smooth.pixel_scale < _APART] = -np.inf
    return starts


def _lead(smooth: Model, scan: Scan, convergence: np.ndarray) -> Tensor:
    """The peak of the potential corrections. They still see a halo whose linear signal the source has absorbed."""
    pixel = np.unravel_index(np.where(np.isnan(scan.found[0]), -np.inf, convergence).argmax(), convergence.shape)
    place = smooth.views[0].grid[pixel]
    return smooth.views[0].tensor([min(scan.lightest(smooth.pixel_scale)[pixel], 10.2), place.real, place.imag])


def _fair(first: Comparison) -> Comparison:
    """Both models on finer cells and the stated PSF, with a galaxy and a noise level that the halo does not distort.

    The smooth one also starts from the other's lens and source, so that it cannot lose by a false minimum.
    """
    config, clumpy = first.config, first.clumpy.adapted().optimised(3)
    blocks, split, pieces = clumpy.detail.cells
    finer = replace(clumpy.detail, cells=(blocks, split * 5 // 4, pieces * 3 // 2))
    (view,) = clumpy.with_arcs()
    fitted_psf, stated = view.band.psf if view.band.has_own_psf else None, view.band.observation.psf[0].cpu().numpy()
    view = refitted(replace(view, band=view.band.with_psf(stated), tolerance=0.0))
    clumpy = settled(clumpy.recut([view], finer))
    if (views := tolerant(clumpy))[0].tolerance:
        clumpy = settled(clumpy.recut(views))
    rivals = (settled(one) for one in (on_data_of(clumpy, first.smooth), without_halo(clumpy).optimised(3)))
    return Comparison(max(rivals, key=lambda one: log_evidence(one, config)), clumpy, first.area, config, fitted_psf)

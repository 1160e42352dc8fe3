"""Population trials: which images to show the detector, and the weight of each verdict.

Few populations hold anything detectable, so plain trials waste most calls. A halo's *margin* is its log mass
less the map's value at its place. Populations are sorted into strata by their largest margin. The Poisson
process gives each stratum's probability exactly, and a population within one can be drawn directly, so the
calls can go to the strata in doubt and the weighted sum stays unbiased, whatever the map's own errors.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np

from detector.detections import Detector
from sensitivity.mapping import map_grid
from sensitivity.maps import SensitivityMap
from sensitivity.sample import LensSample
from simlens.generator import Stream
from simlens.mass_function import LOG_MASS_RANGE, MassFunction
from simlens.runs import Arrays
from simlens.subhaloes import mean_population, radii

Kind = Literal["mass_function", "cutoff", "single_halo_control", "smooth_control", "no_subhaloes"]
_MARGINS = (-0.6, -0.25, 0.1, np.inf)
_FAINTEST_SINGLE = -1.2
"""Lone haloes further below the map than this are taken to act as no halo does."""
_CHANCES = np.array([0.002, 0.04, 0.35, 0.9])
"""Rough detection chances of the strata. They only share out the calls."""
_BLIND = LOG_MASS_RANGE[1] + 0.3


@dataclass(frozen=True)
class Experiment:
    """One kind of image, with one mass function."""

    kind: Kind
    mass_function: MassFunction
    trials: int


@dataclass(frozen=True)
class Design:
    """The trials of one experiment on a sample of lenses. Each stratum pools all lenses."""

    experiment: Experiment
    sample: LensSample
    maps: list[SensitivityMap]
    number: int
    """Of the experiment within its run."""

    @cached_property
    def weights(self) -> np.ndarray:
        """[strata, lenses]: probabilities of each stratum, or for lone haloes their expected numbers."""
        if self.experiment.kind in ("smooth_control", "no_subhaloes"):
            return np.ones((1, len(self.maps)))
        edges = _FAINTEST_SINGLE, *_MARGINS
        louder = np.array([[self._louder(lens, edge).sum() for lens in range(len(self.maps))] for edge in edges])
        if self.experiment.kind == "single_halo_control":
            return louder[:-1] - louder[1:]
        return np.diff(np.exp(-louder[1:]), axis=0, prepend=0)

    @cached_property
    def strata(self) -> np.ndarray:
        """The stratum of each trial. Calls go by Neyman's rule, and at least two to every possible stratum."""
        total = self.weights.sum(1)
        spread = total * np.sqrt(_CHANCES * (1 - _CHANCES))[: len(total)]
        calls = np.round(self.experiment.trials * spread / (spread.sum() or 1)).astype(int)
        return np.repeat(np.arange(len(total)), np.where(total > 0, np.maximum(calls, 2), 0))

    def run(self, detector: Detector, trials: range) -> Arrays:
        """The lens, verdict and heaviest halo of each of `trials`."""
        lenses, rows = zip(*map(self._draw, trials), strict=True)
        is_population = self.experiment.kind not in ("single_halo_control", "no_subhaloes")
        scene = self.sample.populated(lenses, rows, self.experiment.mass_function if is_population else None)
        noise = np.random.default_rng(self.sample.key(Stream.NOISE, self.number, trials.start))
        return {
            "stratum": self.strata[trials.start : trials.stop],
            "lens": np.array(lenses),
            "detected": self.sample.examine(detector, scene, noise).detected,
            "log_mass": np.log10([row[0].max(initial=1) for row in rows]),
        }

    def _draw(self, trial: int) -> tuple[int, np.ndarray]:
        random = np.random.default_rng(self.sample.key(Stream.TRIAL, self.number, trial))
        kind, stratum = self.experiment.kind, self.strata[trial]
        lens = int(random.choice(len(self.maps), p=self.weights[stratum] / self.weights[stratum].sum()))
        if kind == "no_subhaloes":
            return lens, np.empty((4, 0))
        if kind == "smooth_control":
            return lens, mean_population(self.sample.hosts[lens], self.sample.haloes, self.experiment.mass_function)
        if kind == "single_halo_control":
            return lens, self._haloes(lens, (_FAINTEST_SINGLE, *_MARGINS)[stratum], _MARGINS[stratum], "one", random)
        parts = [self._haloes(lens, -np.inf, _MARGINS[max(stratum - 1, 0)], "any", random)]
        if stratum:
            parts.append(self._haloes(lens, _MARGINS[stratum - 1], _MARGINS[stratum], "some", random))
        return lens, np.hstack(parts)

    def _louder(self, lens: int, margin: float) -> np.ndarray:
        """Expected haloes above `margin` in each pixel within 2θ_E."""
        log_mass = self.maps[lens].log_mass
        threshold = np.minimum(log_mass[~np.isnan(log_mass)], _BLIND)
        return self.maps[lens].pixel_mass * self.experiment.mass_function.above(threshold + margin)

    def _haloes(
        self,
        lens: int,
        low: float,
        high: float,
        how_many: Literal["one", "some", "any"],
        random: np.random.Generator,
    ) -> np.ndarray:
        """[4, n] haloes with margins between `low` and `high`. "some" is a Poisson number given that it is not 0."""
        one, host, mass_function = self.maps[lens], self.sample.hosts[lens], self.experiment.mass_function
        floor = self._louder(lens, high)
        counts = self._louder(lens, low) - floor
        mean = counts.sum()
        if how_many == "some":
            # The first arrival, given that there is one, and then whatever follows it.
            count = 1 + random.poisson(max(0, mean + np.log1p(random.random() * np.expm1(-mean))))
        else:
            count = 1 if how_many == "one" else random.poisson(mean)
        pixel = counts.cumsum().searchsorted(random.random(count) * mean, "right").clip(max=len(counts) - 1)
        mass = 10 ** mass_function.log_mass_at((floor[pixel] + counts[pixel] * random.random(count)) / one.pixel_mass)
        x, y, inside = map_grid(host, one.pixel_scale)
        position = (
            np.stack([x[inside][pixel], y[inside][pixel]]) + random.uniform(-0.5, 0.5, (2, count)) * one.pixel_scale
        )
        return np.stack([mass, radii(mass, host, self.sample.haloes, mass_function.log_m_hm, random), *position])

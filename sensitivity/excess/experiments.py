"""Which experiments a run makes, and how they share its detector calls."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Annotated, Literal

from pydantic import Field

from detector.detections import Detector
from sensitivity.excess.trials import BLOCK, Design, Experiment, Kind, Trials
from sensitivity.maps.map import SensitivityMap
from sensitivity.samples.sample import LensSample
from simlens.dark_matter.mass_function import MassFunction, Shape
from simlens.runtime.devices import batch_size
from simlens.runtime.settings import LogMass, settings
from simlens.runtime.shards import Shards

Fraction = Annotated[float, Field(gt=0, le=0.3)]


@settings
class TrialSettings:
    """The population trials of a run."""

    f_sub: Fraction = 0.01
    trials: Annotated[int, Field(ge=20, le=10**8)] = 2000
    """Detector calls over all experiments."""
    half_mode_masses: tuple[LogMass, ...] = (8, 9, 10)
    cutoffs: tuple[Annotated[float, Field(gt=6, lt=11)], ...] = (8, 9, 10)
    cutoff_trials: Annotated[int, Field(ge=0, le=10**8)] = 0
    """Further calls, for the cutoff experiments alone."""
    other_f_subs: tuple[Fraction, ...] = ()
    """CDM is tried at these too."""
    sampling: Literal["stratified", "plain"] = "stratified"
    """`plain` is the paper's: populations as they come, and as many for every experiment."""

    def experiments(self, shape: Shape = "lovell2020") -> list[Experiment]:
        """CDM at `f_sub` comes first."""
        f_sub, cold = self.f_sub, [MassFunction(self.f_sub)]
        groups: list[tuple[Kind, list[MassFunction], int]] = [
            ("mass_function", cold, 20),
            ("mass_function", [MassFunction(f_sub, mass) for mass in sorted(set(self.half_mode_masses))], 30),
            ("mass_function", [MassFunction(other) for other in sorted(set(self.other_f_subs) - {f_sub})], 10),
            ("cutoff", [MassFunction(f_sub, None, cutoff) for cutoff in sorted(set(self.cutoffs))], 20),
            ("single_halo_control", cold, 12),
            ("smooth_control", cold, 3),
            ("no_subhaloes", cold, 5),
        ]
        stratified = self.sampling == "stratified"
        shared = [
            (kind, replace(function, shape=shape), share / len(functions) if stratified else 1)
            for kind, functions, share in groups
            for function in functions
        ]
        per_share = self.trials / sum(share for *_, share in shared)
        extra = {"cutoff": self.cutoff_trials / max(1, len(set(self.cutoffs)))}
        return [
            Experiment(kind, one, max(4, round(share * per_share + extra.get(kind, 0))), stratified)
            for kind, one, share in shared
        ]


def collect(
    shards: Shards,
    experiments: Sequence[Experiment],
    sample: LensSample,
    detector: Detector,
    maps: Sequence[SensitivityMap],
) -> list[Trials]:
    """Run, or read back, every trial of `experiments`."""
    size = BLOCK * batch_size(sample.device, 1, 20)
    return [
        Trials(one, **shards.gather(one.name, one.trials, size, partial(Design(one, sample, maps).run, detector)))
        for one in experiments
    ]

"""Which experiments a run makes, and how they share its detector calls."""

from collections.abc import Sequence
from functools import partial
from typing import Annotated, Literal

from pydantic import Field

from detector.detections import Detector
from sensitivity.excess.trials import Design, Experiment, Kind, Trials
from sensitivity.maps.map import SensitivityMap
from sensitivity.samples.sample import LensSample
from simlens.dark_matter.mass_function import MassFunction
from simlens.runtime.runs import Run
from simlens.runtime.settings import LogMass, settings

Fraction = Annotated[float, Field(gt=0, le=0.3)]
_SHARD = 100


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

    def experiments(self) -> list[Experiment]:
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
            (kind, function, share / len(functions) if stratified else 1)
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
    run: Run, experiments: Sequence[Experiment], sample: LensSample, detector: Detector, maps: list[SensitivityMap]
) -> list[Trials]:
    """Run, or read back, every trial of `experiments`."""
    return [
        Trials(one, **run.shards.gather(one.name, one.trials, _SHARD, partial(Design(one, sample, maps).run, detector)))
        for one in experiments
    ]

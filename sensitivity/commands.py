"""The `sensitivity` and `excess` commands."""

from functools import partial
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from detector.detections import Detector
from sensitivity.excess import Excess
from sensitivity.mapping import as_map, measure_map
from sensitivity.maps import Exposure, SensitivityMap, plot_maps, save_maps
from sensitivity.pseudo_mass import PseudoMassFunction
from sensitivity.sample import LensSample, SampleSettings
from sensitivity.trials import Design, Experiment
from simlens.generator import LogMass, Stream
from simlens.mass_function import DESCRIPTION, MassFunction
from simlens.runs import Run, open_run
from simlens.settings import parse, settings

SHOWN = 12
"""Lenses that a figure has room for."""
_SHARD = 100


@settings
class MapSettings(SampleSettings):
    """Keys of `simlens sensitivity`."""

    calls: Annotated[int, Field(ge=10, le=10_000)] = 400
    """Of the detector, per map."""
    f_sub: Annotated[float, Field(gt=0, le=0.3)] = 0.01


@settings
class ExcessSettings(MapSettings):
    """Keys of `simlens excess`."""

    trials: Annotated[int, Field(ge=20, le=10**8)] = 3000
    """Detector calls over all experiments."""
    half_mode_masses: tuple[LogMass, ...] = (8, 9, 10)
    cutoffs: tuple[Annotated[float, Field(gt=6, lt=11)], ...] = (8, 9, 10)

    def experiments(self) -> list[Experiment]:
        """CDM takes 30% of the trials, the warm models 25%, the cutoffs 20% and the controls 25%."""
        cold, trials = MassFunction(self.f_sub), self.trials
        warm = [MassFunction(self.f_sub, log_m_hm) for log_m_hm in sorted(set(self.half_mode_masses))]
        cut = [MassFunction(self.f_sub, None, cutoff) for cutoff in sorted(set(self.cutoffs))]
        return [
            Experiment("mass_function", cold, trials * 3 // 10),
            *(Experiment("mass_function", function, trials // 4 // len(warm)) for function in warm),
            *(Experiment("cutoff", function, trials // 5 // len(cut)) for function in cut),
            Experiment("single_halo_control", cold, trials * 3 // 20),
            Experiment("smooth_control", cold, trials // 20),
            Experiment("no_subhaloes", cold, trials // 20),
        ]


def sensitivity(**keys: Any) -> Path:
    """Map each lens and give the path of `sensitivity.fits`. Keywords: `MapSettings`."""
    config = parse(MapSettings, keys)
    sample, detector = config.prepare()
    with open_run("sensitivity", config, [*config.input_files(), detector.path]) as run:
        if not run.finished("sensitivity.fits"):
            run.save_summary(describe_maps(make_maps(run, sample, detector, config.calls), config.f_sub))
    return run.path / "sensitivity.fits"


def excess(**keys: Any) -> Path:
    """Map each lens, run the population trials and give the path of `excess.csv`. Keywords: `ExcessSettings`."""
    config = parse(ExcessSettings, keys)
    sample, detector = config.prepare()
    with open_run("excess", config, [*config.input_files(), detector.path]) as run:
        if not run.finished("excess.csv"):
            maps = make_maps(run, sample, detector, config.calls)
            measured, pseudo = run_trials(run, sample, detector, maps, config)
            results = {"excess": measured.summary(), "pseudo_mass_function": pseudo.summary()}
            run.save_summary(results | describe_maps(maps, config.f_sub))
        return run.path / "excess.csv"


def make_maps(run: Run, sample: LensSample, detector: Detector, calls: int) -> list[SensitivityMap]:
    """Measure every lens's map, and store them with their figure."""
    shards = run.shards("maps", len(sample), 1, lambda lens: measure_map(sample, lens.start, detector, calls))
    maps = [as_map(sample, lens, detector, arrays) for lens, arrays in enumerate(shards)]
    save_maps(run.path / "sensitivity.fits", maps)
    run.save_figure("sensitivity", plot_maps(maps[:SHOWN]))
    return maps


def run_trials(
    run: Run, sample: LensSample, detector: Detector, maps: list[SensitivityMap], config: ExcessSettings
) -> tuple[Excess, PseudoMassFunction]:
    """Run every experiment, and store the excess and the pseudo-mass function with their figures."""
    results = []
    for number, experiment in enumerate(config.experiments()):
        design, function = Design(experiment, sample, maps, number), experiment.mass_function
        value = function.log_m_cutoff if function.log_m_hm is None else function.log_m_hm
        name = experiment.kind + ("" if value is None else f"={value}")
        results.append((design, run.gather(name, len(design.strata), _SHARD, partial(design.run, detector))))
    exposure = Exposure.of(maps)
    measured = Excess.of(results, exposure, detector.fingerprint)
    rows = [measured.cold, *measured.of_kind("cutoff")]
    pseudo = PseudoMassFunction.fit(rows, exposure, detector.fingerprint, sample.key(Stream.CHAIN))
    measured.save(run.path / "excess.csv")
    pseudo.save(run.path / "pseudo_mass_function.json")
    run.save_figure("excess", measured.plot())
    run.save_figure("pseudo_mass_function", pseudo.plot())
    return measured, pseudo


def describe_maps(maps: list[SensitivityMap], f_sub: float) -> dict[str, Any]:
    """Reach over the whole sample, and each lens's μ_sub and p_det in CDM."""
    areas, cold = [np.count_nonzero(~np.isnan(one.log_mass)) for one in maps], MassFunction(f_sub)
    counts = [one.expected(cold) for one in maps]
    return {
        "mass_function": DESCRIPTION,
        "f_sub": f_sub,
        "reach": {
            f"1e{mass}": float(np.average([one.reach(mass) for one in maps], weights=areas)) for mass in (9, 10, 11)
        },
        "lenses": [
            {
                "name": one.name,
                "mu_sub": mu,
                "mu_sub_error": mu * one.header["MUERROR"],
                "p_det": float(-np.expm1(-mu)),
            }
            for one, mu in zip(maps, counts, strict=True)
        ],
    }

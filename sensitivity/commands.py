"""The `sensitivity` and `excess` commands."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field

from detector.detections import Detector
from sensitivity.excess.experiments import Fraction, TrialSettings, collect
from sensitivity.excess.measurement import Excess, own_false_rates
from sensitivity.excess.scores import ScoreModel
from sensitivity.maps.adaptive import as_map, measure_map
from sensitivity.maps.from_evidence import imaging_map
from sensitivity.maps.ladder import measure_ladder
from sensitivity.maps.map import Exposure, SensitivityMap, plot_maps, reach, save_maps
from sensitivity.pseudo_mass import PseudoMassFunction
from sensitivity.samples.sample import LensSample
from sensitivity.samples.selection import IMAGING, Mocks, SampleSettings, Table, usable_fits
from simlens.dark_matter.mass_function import MassFunction, describe_shape
from simlens.dark_matter.subhaloes import HaloSettings
from simlens.lens_table.rows import LensRow
from simlens.runtime.errors import InputError
from simlens.runtime.runs import Run, open_run
from simlens.runtime.seeds import Stream
from simlens.runtime.settings import parse, settings
from simlens.runtime.shards import Arrays

SHOWN = 12
"""Lenses that a figure has room for."""


@settings
class MapSettings(SampleSettings):
    """How maps are measured."""

    calls: Annotated[int, Field(ge=10, le=10_000)] = 600
    """Of the detector, per map, at most."""
    mapping: Literal["fast", "ladder"] = "fast"
    """`ladder` is the paper's: 21 masses at every pixel."""
    f_sub: Fraction = 0.01


@settings
class SensitivitySettings(MapSettings):
    """Keys of `simlens sensitivity`."""

    mass_function: Literal["half_mode", "power_law"] | None = None
    """Which posterior maps by `model=imaging` are for: by default `power_law`, in pseudo-Jaffe masses."""

    def __post_init__(self) -> None:
        if self.mass_function == "power_law" and self.model != IMAGING:
            raise ValueError("mass_function=power_law needs model=imaging, which measures subhaloes' masses")
        if self.model == IMAGING and self.haloes != HaloSettings():
            raise ValueError("model=imaging fixes the haloes: choose their profile with mass_function=")


@settings
class ExcessSettings(MapSettings, TrialSettings):
    """Keys of `simlens excess`."""


@dataclass(frozen=True)
class Findings:
    """What the trials of a run give."""

    maps: list[SensitivityMap]
    """With each lens's own false-positive rate."""
    excess: Excess
    pseudo_mass_function: PseudoMassFunction

    def summary(self) -> dict[str, Any]:
        results = {"excess": self.excess.summary(), "pseudo_mass_function": self.pseudo_mass_function.summary()}
        return results | describe_maps(self.maps, self.excess.cold.f_sub)


def sensitivity(**keys: Any) -> Path:
    """Map each lens and give the path of `sensitivity.fits`. Keywords: `SensitivitySettings`."""
    config = parse(SensitivitySettings, keys)
    lenses = config.select()
    with open_run("sensitivity", config, lenses.inputs) as run:
        if not run.finished("sensitivity.fits"):
            if config.model == IMAGING:
                maps = _imaging_maps(run, lenses, "nfw" if config.mass_function == "half_mode" else "pseudo_jaffe")
            else:
                maps = make_maps(run, lenses.sample(run), lenses.detector, config)
            store_maps(run, maps)
            run.save_summary(describe_maps(maps, config.f_sub) | _left_out(lenses, maps))
    return run.path / "sensitivity.fits"


def excess(**keys: Any) -> Path:
    """Map each lens, run the population trials and give the path of `excess.csv`. Keywords: `ExcessSettings`."""
    config = parse(ExcessSettings, keys)
    if config.model == IMAGING:
        raise InputError("Population trials need thousands of verdicts, which model=imaging is too slow to give.")
    lenses = config.select()
    with open_run("excess", config, lenses.inputs) as run:
        if not run.finished("excess.csv"):
            sample = lenses.sample(run)
            maps = make_maps(run, sample, lenses.detector, config)
            run.save_summary(run_trials(run, sample, lenses.detector, maps, config).summary() | _left_out(lenses, maps))
    return run.path / "excess.csv"


def _imaging_maps(run: Run, lenses: Mocks | Table, profile: str) -> list[SensitivityMap]:
    """A mock is modelled from one image of it without subhaloes."""
    detector, rows = lenses.config.imaging(), dict[str, LensRow]()
    if isinstance(lenses, Table):
        rows = {lenses.rows[i].name: lenses.rows[i] for i in lenses.first_rows}
        names, fits = list(rows), detector.analyse_table(run, list(rows.values()), until="scan")
    else:
        sample = lenses.lenses

        def analysed(lens: range) -> Arrays:
            return detector.analyse(sample.observe(sample.scene[lens.start], [sample.key(Stream.MAP, *lens)]), "scan")

        names, fits = sample.names, list(run.shards.stream("imaging", len(sample), 1, analysed))
    usable = usable_fits(dict(zip(names, fits, strict=True)))
    return [imaging_map(name, fit, profile, detector, rows.get(name)) for name, fit in usable.items()]


def _left_out(lenses: Mocks | Table, maps: list[SensitivityMap]) -> dict[str, list[str]]:
    names = {row.name for row in lenses.rows} if isinstance(lenses, Table) else set(lenses.lenses.names)
    if missing := sorted(names - {one.name for one in maps}):
        logging.getLogger("simlens").warning(
            f"{len(missing):,} lenses could not be modelled, and have no map: `simlens imaging` says why."
        )
    return {"without_map": missing}


def make_maps(run: Run, sample: LensSample, detector: Detector, config: MapSettings) -> list[SensitivityMap]:
    """Measure every lens's map."""
    if config.mapping == "ladder":
        shards = (measure_ladder(run, sample, lens, detector) for lens in range(len(sample)))
        return [as_map(sample, lens, detector, arrays) for lens, arrays in enumerate(shards)]
    fast = run.shards.stream(
        "maps", len(sample), 1, lambda lens: measure_map(sample, lens.start, detector, config.calls)
    )
    return [as_map(sample, lens, detector, arrays) for lens, arrays in enumerate(fast)]


def store_maps(run: Run, maps: list[SensitivityMap]) -> None:
    save_maps(run.path / "sensitivity.fits", maps)
    run.save_figure("sensitivity", plot_maps(maps[:SHOWN]))


def run_trials(
    run: Run, sample: LensSample, detector: Detector, maps: list[SensitivityMap], config: TrialSettings
) -> Findings:
    """Run every experiment, and store the maps and all that follows from the trials."""
    results, exposure = collect(run, config.experiments(), sample, detector, maps), Exposure.of(maps)
    rates = own_false_rates(results[-1], len(maps), detector.false_positive_rate).tolist()
    maps = [replace(one, header={**one.header, "FPRATE": rate}) for one, rate in zip(maps, rates, strict=True)]
    measured = Excess.of(results, exposure, detector.fingerprint)
    rows = [measured.cold, *measured.of_kind("cutoff")]
    pseudo = PseudoMassFunction.fit(rows, exposure, detector.fingerprint, sample.key(Stream.CHAIN))
    store_maps(run, maps)
    measured.save(run.path / "excess.csv")
    pseudo.save(run.path / "pseudo_mass_function.json")
    ScoreModel.learn(results, exposure, detector.fingerprint).save(run.path / "score_model.json")
    run.save_figure("excess", measured.plot())
    run.save_figure("pseudo_mass_function", pseudo.plot())
    return Findings(maps, measured, pseudo)


def describe_maps(maps: list[SensitivityMap], f_sub: float) -> dict[str, Any]:
    """Reach over the whole sample, and each lens's μ_sub and p_det in CDM."""
    cold, masses = MassFunction(f_sub), np.array([9, 10, 11])
    counts = [one.expected(cold) for one in maps]
    return {
        "mass_function": describe_shape("lovell2020"),
        "f_sub": f_sub,
        "reach": {f"1e{mass}": float(share) for mass, share in zip(masses, reach(maps, masses), strict=True)},
        "lenses": [
            {
                "name": one.name,
                "mu_sub": mu,
                "mu_sub_error": mu * one.header.get("MUERROR", 0),
                "p_det": float(-np.expm1(-mu)),
                "false_positive_rate": one.header["FPRATE"],
            }
            for one, mu in zip(maps, counts, strict=True)
        ],
    }

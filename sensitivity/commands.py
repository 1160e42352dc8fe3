"""The `sensitivity` and `excess` commands."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from detector.choice import IMAGING
from sensitivity.excess.experiments import Fraction, TrialSettings
from sensitivity.maps.survey import MapSettings, SensitivityMaps, map_sensitivity
from sensitivity.samples.sample import LensSample
from sensitivity.samples.selection import SampleSettings, Selection
from sensitivity.trials import PopulationTrials, require_injections, run_trials
from simlens.dark_matter.mass_function import MassFunction
from simlens.dark_matter.model import DarkMatter
from simlens.dark_matter.subhaloes import HaloSettings
from simlens.runtime.runs import Run, open_run
from simlens.runtime.settings import fields_of, parse, settings

log = logging.getLogger("simlens")


@settings
class SensitivitySettings(SampleSettings, MapSettings):
    """Keys of `simlens sensitivity`."""

    f_sub: Fraction = 0.01
    mass_function: Literal["half_mode", "power_law"] | None = None
    """Which posterior maps by `model=imaging` are for: by default `power_law`, in pseudo-Jaffe masses."""

    def __post_init__(self) -> None:
        if self.mass_function == "power_law" and self.model != IMAGING:
            raise ValueError("mass_function=power_law needs model=imaging, which measures subhaloes' masses")
        if self.model == IMAGING and self.haloes != HaloSettings():
            raise ValueError("model=imaging fixes the haloes: choose their profile with mass_function=")

    def mapped_haloes(self) -> HaloSettings | None:
        """None where they are the lenses' own."""
        if self.model != IMAGING:
            return None
        return HaloSettings(profile="nfw" if self.mass_function == "half_mode" else "pseudo_jaffe")


@settings
class ExcessSettings(SampleSettings, MapSettings, TrialSettings):
    """Keys of `simlens excess`."""


def sensitivity(**keys: Any) -> Path:
    """Map each lens and give the path of `sensitivity.fits`. Keywords: `SensitivitySettings`."""
    config = parse(SensitivitySettings, keys)
    selection = config.select()
    detector = selection.detector
    with open_run("sensitivity", config, selection.inputs) as run:
        if not run.finished("sensitivity.fits"):
            sample = selection.sample(run.shards)
            if haloes := config.mapped_haloes():
                sample = replace(sample, dark_matter=DarkMatter(name="paper", haloes=haloes))
            maps = map_sensitivity(sample, detector, shards=run.shards, **fields_of(config, MapSettings))
            store_maps(run, maps)
            run.save_summary(
                maps.summary(MassFunction(config.f_sub, shape=sample.haloes.mass_function)) | {"message": str(maps)}
            )
    return run.path / "sensitivity.fits"


def excess(**keys: Any) -> Path:
    """Map each lens, run the population trials and give the path of `excess.csv`. Keywords: `ExcessSettings`."""
    config = parse(ExcessSettings, keys)
    selection = config.select()
    require_injections(selection.detector)
    with open_run("excess", config, selection.inputs) as run:
        if not run.finished("excess.csv"):
            trials = stored_trials(run, selection, selection.sample(run.shards))
            run.save_summary(trials.summary() | {"message": str(trials)})
    return run.path / "excess.csv"


def store_maps(run: Run, maps: SensitivityMaps) -> None:
    maps.save(run.path / "sensitivity.fits")
    run.save_figure("sensitivity", maps.plot())
    if maps.left_out:
        log.warning(f"{len(maps.left_out):,} of the lenses have no map: summary.json says why.")


def stored_trials(run: Run, selection: Selection, sample: LensSample) -> PopulationTrials:
    """Make the maps and the trials that the selection's keys ask for, and store them with their figures."""
    config, detector = selection.config, selection.detector
    maps = map_sensitivity(sample, detector, shards=run.shards, **fields_of(config, MapSettings))
    trials = run_trials(sample, maps, detector, shards=run.shards, **fields_of(config, TrialSettings))
    trials.save(run.path)
    store_maps(run, trials.maps)
    if trials.pseudo_mass_function is not None:
        run.save_figure("excess", trials.plot())
        run.save_figure("pseudo_mass_function", trials.pseudo_mass_function.plot())
    return trials

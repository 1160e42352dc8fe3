"""The `run` command: the whole chain, from lenses to a posterior and its report."""

from pathlib import Path
from typing import Any

from inference.chain.mock_survey import run_mocks
from inference.chain.own_lenses import run_table
from sensitivity.commands import ExcessSettings
from sensitivity.samples.sample import LensSample
from simlens.dark_matter.mass_function import MassFunction
from simlens.runtime.errors import InputError
from simlens.runtime.runs import open_run
from simlens.runtime.settings import LogMass, parse, settings


@settings
class ChainSettings(ExcessSettings):
    """Keys of `simlens run`."""

    log_m_hm: LogMass | None = 9.0
    """The truth behind a mock survey; None is CDM."""


def run(**keys: Any) -> Path:
    """Run the whole chain and give the path of `report.html`. Keywords: `ChainSettings`."""
    config = parse(ChainSettings, keys)
    selection = config.select()
    mocks, detector = selection.lenses, selection.detector
    if isinstance(mocks, LensSample) and not detector.takes_injections:
        raise InputError(f"model={detector.name} needs a lens table as input=.")
    with open_run("run", config, selection.inputs) as folder:
        if not folder.finished("report.html"):
            if isinstance(mocks, LensSample):
                truth = MassFunction(config.f_sub, config.log_m_hm, shape=mocks.haloes.mass_function)
                folder.save_summary(run_mocks(folder, selection, mocks, truth))
            else:
                folder.save_summary(run_table(folder, selection, config))
    return folder.path / "report.html"

"""The `run` command: the whole chain, from lenses to a posterior and its report."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from detector.detection_table import read_verdicts, write_detections
from detector.detections import Detector
from inference.commands import infer
from inference.inputs import join, read_rate_factor
from inference.likelihood import RateFactor
from inference.outlook import Outlook
from inference.posterior import Posterior
from inference.report import Findings, write_report
from sensitivity.commands import SHOWN, ExcessSettings, describe_maps, make_maps, run_trials
from sensitivity.maps import Exposure
from sensitivity.sample import LensSample
from simlens.generator import LogMass, Stream
from simlens.mass_function import MassFunction
from simlens.observation import Observation
from simlens.runs import Run, open_run
from simlens.settings import parse, settings
from simlens.subhaloes import draw_population

_LARGER_SURVEYS = (100, 1000)


@settings
class ChainSettings(ExcessSettings):
    """Keys of `simlens run`."""

    log_m_hm: LogMass | None = 9.0
    """The truth behind the mock survey; None is CDM."""


def run(**keys: Any) -> Path:
    """Run the whole chain and give the path of `report.html`. Keywords: `ChainSettings`."""
    config = parse(ChainSettings, keys)
    sample, detector = config.prepare()
    truth = MassFunction(config.f_sub, config.log_m_hm)
    with open_run("run", config, [*config.input_files(), detector.path]) as folder:
        if folder.finished("report.html"):
            return folder.path / "report.html"
        shown = _observe_survey(folder, sample, detector, truth)
        maps = make_maps(folder, sample, detector, config.calls)
        excess, pseudo = run_trials(folder, sample, detector, maps, config)

        exposure, verdicts = Exposure.of(maps), read_verdicts(folder.path / "detections.csv")
        survey, left_out = join(exposure, verdicts)
        factor = read_rate_factor(folder.path / "excess.csv", exposure) if excess.cold.expected else RateFactor.one()
        posterior, inferred = infer(folder, survey, left_out, None, factor, truth.log_m_hm)
        random = np.random.default_rng(sample.key(Stream.SURVEY))
        outlooks = [Outlook.simulate(exposure, lenses, truth, factor, random) for lenses in _LARGER_SURVEYS]
        summary = {
            "truth": {"log_m_hm": truth.log_m_hm, "f_sub": truth.f_sub},
            "detector": detector.summary(),
            "posterior": inferred,
            "larger_surveys": [outlook.summary() for outlook in outlooks],
            "excess": excess.summary(),
            "pseudo_mass_function": pseudo.summary(),
            **describe_maps(maps, config.f_sub),
        }
        known = Posterior(survey.log_likelihood(truth.f_sub, factor))
        write_report(folder, Findings(summary, shown, maps, verdicts, excess, posterior, known, outlooks))
        folder.save_summary(summary)
        return folder.path / "report.html"


def _observe_survey(folder: Run, sample: LensSample, detector: Detector, truth: MassFunction) -> Observation:
    """Give each lens one population from `truth`, store the detector's verdicts, and give the first images."""

    def observe(lenses: range) -> Observation:
        randoms = [np.random.default_rng(sample.key(Stream.SUBHALOES, lens)) for lens in lenses]
        rows = [
            draw_population(random, sample.hosts[i], sample.haloes, truth)
            for random, i in zip(randoms, lenses, strict=True)
        ]
        seeds = [(int(random.integers(2**63)),) for random in randoms]
        return sample.renderer.observe(sample.populated(lenses, rows, truth), seeds)

    found = folder.gather("survey", len(sample), 100, lambda lenses: asdict(detector(observe(lenses))))
    write_detections(folder.path / "detections.csv", [found | {"name": np.array(sample.names)}], detector)
    return observe(range(min(SHOWN, len(sample))))

"""The whole chain on a table of cutouts.

The posterior takes one detector's verdicts with that same detector's maps. Gravitational imaging supplies the lens
models. Unless it is that detector, its own verdicts are a second opinion, which only the report shows.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from detector.detect import find_subhaloes
from detector.detection_table import Verdict
from detector.imaging.result import ImageAnalysis
from detector.imaging.survey import ImagingResult
from inference.chain.report import write_report
from inference.commands import describe_posterior, store_posterior
from inference.posterior.inference import infer_half_mode_mass
from sensitivity.commands import ExcessSettings, store_maps, stored_trials
from sensitivity.imaging import figure_name, store_imaging
from sensitivity.maps import Exposure, plot_maps
from sensitivity.maps.survey import SensitivityMaps, map_sensitivity
from sensitivity.samples.fitted import NoUsableLens
from sensitivity.samples.sample import LensSample
from sensitivity.samples.selection import Selection
from simlens.dark_matter.mass_function import MassFunction
from simlens.runtime.runs import Run
from simlens.runtime.storage import file_stem


@dataclass(frozen=True)
class _Band:
    """What the report shows of one image."""

    analysis: ImageAnalysis
    verdict: Verdict
    figure: str | None


@dataclass
class _Lens:
    name: str
    bands: list[_Band] = field(default_factory=list)
    counted: _Band | None = None
    """The one that the posterior uses."""
    map_figure: str | None = None


def run_table(run: Run, selection: Selection, config: ExcessSettings) -> dict[str, Any]:
    """Store every result and the report, and give the summary."""
    assert not isinstance(selection.lenses, LensSample)
    detector, imaging = selection.detector, selection.modelled(run.shards)
    store_imaging(run, imaging)
    verdicts = imaging.verdicts
    if second_opinion := imaging[0].fingerprint != detector.fingerprint:
        verdicts = find_subhaloes(selection.lenses, detector, shards=run.shards)
    verdicts.save(run.path / "detections.csv")

    summary: dict[str, Any] = {"detector": detector.summary()}
    trials, shape = None, config.haloes.mass_function
    try:
        sample = selection.fitted(imaging)
        if detector.takes_injections:
            trials = stored_trials(run, selection, sample)
            maps, summary = trials.maps, summary | trials.summary()
        else:
            store_maps(run, maps := map_sensitivity(sample, detector, shards=run.shards))
            summary |= maps.summary(MassFunction(config.f_sub, shape=shape))
    except NoUsableLens as error:
        maps, message = (
            SensitivityMaps([], error.left_out),
            "No lens has a verdict and a map, so there is no posterior.",
        )
        summary["posterior"] = {"lenses": 0, "detections": 0, "message": message, "left_out": error.left_out}
    else:
        posterior = infer_half_mode_mass(verdicts, trials or maps, mass_function=shape)
        store_posterior(run, posterior)
        summary["posterior"] = describe_posterior(posterior, Exposure.of(maps), None, shape)

    outcome, shown = summary["posterior"], _lenses(run, imaging, verdicts, maps, second_opinion)
    write_report(run, "own_lenses.html", **summary, sections=shown, trials=trials, second_opinion=second_opinion)
    counts = f"Lenses with a verdict: {outcome['lenses']:,} of {len(shown):,}. Detections: {outcome['detections']:,}. "
    return summary | {"message": counts + outcome["message"]}


def _lenses(
    run: Run, imaging: ImagingResult, verdicts: Sequence[Verdict], maps: SensitivityMaps, draw_maps: bool
) -> list[_Lens]:
    lenses: dict[str, _Lens] = {}
    for index, (analysis, verdict) in enumerate(zip(imaging, verdicts, strict=True)):
        figure = None if analysis.smooth is None else figure_name(index, analysis.title)
        lenses.setdefault(analysis.name, _Lens(analysis.name)).bands.append(_Band(analysis, verdict, figure))
    for index, one in enumerate(maps):
        lens = lenses[one.name]
        lens.counted = next(band for band in lens.bands if band.analysis.band == one.header["BAND"])
        if draw_maps:
            lens.map_figure = f"maps/{file_stem(index, one.name)}"
            run.save_figure(lens.map_figure, plot_maps([one]))
    return list(lenses.values())

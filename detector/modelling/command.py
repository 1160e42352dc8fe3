"""Modelling a set of lenses: in memory, and as the `model` command."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from threadpoolctl import threadpool_limits

from detector.fit.modeller import fit_lens
from detector.fit.result import LensFit
from detector.fit.settings import ModelSettings
from detector.image_sets import Lenses, MockImages, image_set
from detector.modelling.export import write_lenstronomy
from detector.modelling.result import LensModel
from detector.modelling.survey import TABLE, LensModels, Tally, store, write_models
from detector.prepare.cutouts import Hints, hints_of
from simlens.lens_table import LensImage, LensRow, read_lens_table
from simlens.lens_table.rows import files_of
from simlens.lensing.cosmology import distances
from simlens.mocks.catalogue import is_catalogue
from simlens.runtime.devices import choose_device, full_precision, map_chunks
from simlens.runtime.errors import InputError
from simlens.runtime.runs import SharedRunSettings, open_run
from simlens.runtime.seeds import Seed
from simlens.runtime.settings import PathText, fields_of, parse, settings
from simlens.runtime.shards import Arrays

_LENSES_PER_SHARD = 16
"""The same on every machine, so that any of them can resume or share a run."""


@settings
class ModelCommandSettings(ModelSettings, SharedRunSettings):
    """Keys of `simlens model`."""

    input: PathText
    figures: bool = True
    """Whether to draw each lens."""
    seed: Seed = 0
    """The modeller draws nothing at random, so this changes no model."""


@dataclass
class _Lens:
    """All that was read of one lens, by band."""

    name: str
    images: dict[str, LensImage] = field(default_factory=dict)
    hints: list[Hints] = field(default_factory=list)
    faults: list[tuple[str, str]] = field(default_factory=list)


Sample = MockImages | Sequence[Sequence[LensRow]]
"""Mocks, or the rows of each lens."""


def model_lenses(lenses: Lenses, *, device: str | torch.device | None = None, **keys: Any) -> LensModels:
    """Fit each lens's mass, its galaxy's light and its source.

    `lenses` are mocks, a catalogue, or a lens table's path or rows. Rows that share a name are one lens, and are
    fitted together. Redshifts are optional. Further keywords are the fields of `detector.fit.settings.ModelSettings`.
    """
    config, sample, chosen = parse(ModelSettings, keys), _sample(lenses), choose_device(device)
    distances(config.cosmology)
    starts = range(0, len(sample), _LENSES_PER_SHARD)
    spans = (range(start, min(start + _LENSES_PER_SHARD, len(sample))) for start in starts)
    return LensModels([one for span in spans for one in _modelled(sample, span, config, chosen)])


def model(**keys: Any) -> Path:
    """Model every lens of `input`, in constant memory, and give the path of `lens_models.csv`."""
    config = parse(ModelCommandSettings, keys)
    sample, device = _sample(config.input), choose_device(config.device)
    fitting = ModelSettings(**fields_of(config, ModelSettings))
    distances(config.cosmology)
    files = [] if isinstance(sample, MockImages) else files_of([row for rows in sample for row in rows])
    with open_run("model", config, [Path(config.input), *files]) as run:
        table = run.path / TABLE

        def shard(span: range) -> Arrays:
            """Each lens's files are written at once, so a shard need keep only its rows of the table."""
            rows = []
            for number, one in zip(span, _modelled(sample, span, fitting, device), strict=True):
                rows.append(store(table, number, one))
                stem = rows[-1]["model_file"].removesuffix(".fits")
                if one.mass is not None and one.bands:
                    write_lenstronomy(run.path / f"{stem}_lenstronomy.npz", one.mass, one.bands)
                    if config.figures:
                        run.save_figure(stem, one.plot())
            return {"rows": np.array([json.dumps(row).encode() for row in rows])}

        if not run.finished(TABLE):
            tally, shards = Tally(), run.shards.stream("lenses", len(sample), _LENSES_PER_SHARD, shard)
            write_models(table, (tally.add(json.loads(row)) for arrays in shards for row in arrays["rows"]))
            for leftover in run.path.glob(f"{table.stem}/.partial-*"):
                leftover.unlink()
            counts = {"lenses": len(sample), "statuses": tally.statuses, "with_band_left_out": tally.with_band_left_out}
            run.save_summary(counts | {"message": str(tally)})
            run.shards.discard()
    return table


def _sample(lenses: Lenses) -> Sample:
    if isinstance(lenses, str | Path) and not is_catalogue(lenses):
        lenses = read_lens_table(lenses, require_redshifts=False)
    if isinstance(images := image_set(lenses), MockImages):
        return images
    by_name: dict[str, list[LensRow]] = {}
    for row in images.rows:
        by_name.setdefault(row.name, []).append(row)
    return list(by_name.values())


def _read(sample: Sample, span: range) -> Iterator[_Lens]:
    if isinstance(sample, MockImages):
        zero_point = sample.mocks.config.camera().zero_point
        for name, observation in map(sample.one, span):
            yield _Lens(name, {"": LensImage(observation, unit="electron/s", zero_point=zero_point)}, [Hints()])
        return
    for rows in sample[span.start : span.stop]:
        lens = _Lens(rows[0].name)
        for row in rows:
            try:
                image = row.read(require_redshifts=False)
                if row.band in lens.images:  # Rows of two tables may have been put together.
                    raise InputError(f"{row.where}: it has the same name and band as an earlier row.")
                lens.images[row.band] = image
                lens.hints.append(hints_of(row, image))
            except InputError as error:
                lens.faults.append((row.band, str(error)))
        yield lens


@full_precision()
def _modelled(sample: Sample, span: range, config: ModelSettings, device: torch.device) -> list[LensModel]:
    """Only the fits run side by side, since astropy and matplotlib are not safe in threads."""

    def fitted(lens: _Lens) -> LensFit:
        if not lens.images:
            return LensFit("bad_input: " + " ".join(cause for _, cause in lens.faults))
        observations = (image.observation.to(device) for image in lens.images.values())
        return fit_lens(list(zip(observations, lens.hints, strict=True)), config)

    lenses, models = list(_read(sample, span)), []
    with threadpool_limits(1, "blas"):  # NumPy's own threads would spin on the cores that other lenses need.
        fits = map_chunks(fitted, lenses, device)
    for lens, fit in zip(lenses, fits, strict=True):
        faults = [f"{band}: {cause}".removeprefix(": ") for band, cause in lens.faults] if lens.images else []
        models.append(LensModel.of(fit, lens.name, lens.images, config.cosmology, " ".join(faults)))
    return models

"""The `sources` and `mock` commands."""

from dataclasses import field
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from simlens.mocks.catalogue import Catalogue, catalogue_arrays, write_catalogue
from simlens.mocks.generator import MockGenerator, MockSettings
from simlens.runtime.devices import batch_size
from simlens.runtime.runs import RunSettings, SharedRunSettings, open_run
from simlens.runtime.seeds import Seed
from simlens.runtime.settings import PathText, parse, settings
from simlens.sources.build import build_library, builtin_library
from simlens.sources.library import SPLITS


@settings
class SourcesSettings(RunSettings):
    """Keys of `simlens sources`."""

    input: Annotated[
        tuple[PathText, ...],
        BeforeValidator(lambda value: [value] if isinstance(value, str | Path) else value),
    ] = field(default_factory=tuple)
    builtin: bool = True
    kind: Literal["auto", "stamps", "mosaic"] = "auto"
    seed: Seed = 0
    """Accepted like everywhere else. A galaxy's split never depends on it."""


@settings
class CatalogueSettings(MockSettings, SharedRunSettings):
    """Keys of `simlens mock`."""

    n: Annotated[int, Field(ge=1, le=10**9)] = 100


def sources(**keys: Any) -> Path:
    """Build a source library and give its path. Keywords: `SourcesSettings`."""
    from simlens.sources.fits_input import fits_files  # It loads photutils, which `mock` should not wait for.

    config = parse(SourcesSettings, keys)
    inputs = [Path(name) for name in config.input]
    with open_run("sources", config, [file for path in inputs for file in fits_files(path)]) as run:
        if not run.finished("sources.h5"):
            library = build_library(inputs, config.builtin, config.kind) if inputs else builtin_library()
            library.save(run.path / "sources.h5")
            run.save_figure("sources", library.plot())
            run.save_summary({"galaxies": {split: library.splits.count(split) for split in SPLITS}})
        return run.path / "sources.h5"


def mock(**keys: Any) -> Path:
    """Write a catalogue of mocks and give its path. Keywords: `CatalogueSettings`."""
    config = parse(CatalogueSettings, keys)
    generator = MockGenerator(config, device=config.device)
    with open_run("mock", config, config.input_files()) as run:
        path = run.path / "catalogue.h5"
        if not run.finished(path.name):
            size = generator.instrument.grid.images_per_shard
            size = batch_size(generator.renderer.device, cpu=size, gpu=8 * size)
            shards = run.shards.stream("mocks", config.n, size, lambda rows: catalogue_arrays(generator(rows)))
            write_catalogue(path, generator.origin, generator.library.stamps, shards)
            catalogue = Catalogue(path)
            run.save_figure("mocks", catalogue.mocks(range(min(8, config.n))).plot())
            counts = {"subhaloes": catalogue.subhalo_count, "field_haloes": catalogue.field_halo_count}
            run.save_summary({"mocks": config.n, **counts, "dark_matter": generator.dark_matter.label})
        run.shards.discard()
    return path

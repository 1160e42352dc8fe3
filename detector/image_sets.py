"""The named images that a detector is shown: mocks, a catalogue or a lens table, a shard at a time."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import torch

from detector.choice import ImageKind
from detector.detections import Detector
from detector.prepare.cutouts import load_row, prepare
from detector.selection import judge_simulated
from simlens.lens_table import LensRow, read_lens_table
from simlens.lens_table.rows import files_of
from simlens.mocks.catalogue import Catalogue, is_catalogue
from simlens.mocks.result import Mocks
from simlens.observing.observation import Observation
from simlens.runtime.devices import batch_size
from simlens.runtime.errors import InputError
from simlens.runtime.shards import Arrays

Lenses = Mocks | Catalogue | Sequence[LensRow] | str | Path
"""Mocks in memory or in a catalogue, the rows of a lens table, or the path of a catalogue or a table."""


@dataclass(frozen=True)
class MockImages:
    """Their truth is passed on for the statistics, but never shown to the detector."""

    mocks: Mocks | Catalogue
    files = ()

    def __len__(self) -> int:
        return len(self.mocks)

    @property
    def kind(self) -> ImageKind:
        config = self.mocks.config
        return ImageKind(config.camera().pixel_scale, config.multipoles, self.mocks.renderer("cpu").ideal)

    def shard_size(self, device: torch.device) -> int:
        images = self.mocks.config.camera().grid.images_per_shard
        return batch_size(device, images, 16 * images)

    def one(self, row: int) -> tuple[str, Observation]:
        mocks = self._rows(range(row, row + 1))
        return mocks.names[0], mocks.observation

    def judge(self, detector: Detector, rows: range) -> Arrays:
        mocks = self._rows(rows)
        haloes = mocks.scene.subhaloes
        heaviest = np.zeros(len(rows)) if haloes is None else haloes.mass.cpu().numpy().max(1, initial=0)
        labels = {"name": np.array(mocks.names), "identity": np.array(mocks.identities), "heaviest": heaviest}
        if mocks.config.subhaloes == "population":
            labels["dark_matter"] = np.full(len(rows), mocks.dark_matter.label)
        noise = mocks.config.camera().point_source_noise
        return vars(judge_simulated(detector, mocks.observation, mocks.scene, noise)) | labels

    def _rows(self, rows: range) -> Mocks:
        return self.mocks[rows.start : rows.stop] if isinstance(self.mocks, Mocks) else self.mocks.mocks(rows)


@dataclass(frozen=True)
class TableImages:
    """The cutouts of a lens table."""

    rows: Sequence[LensRow]

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def files(self) -> list[Path]:
        return files_of(self.rows)

    @cached_property
    def kind(self) -> ImageKind:
        """That of the first row that can be read."""
        for row in self.rows:
            with suppress(InputError):
                return ImageKind(float(row.load().pixel_scale))
        return ImageKind()

    def shard_size(self, device: torch.device) -> int:
        return batch_size(device, 128, 1024)

    def one(self, row: int) -> tuple[str, Observation]:
        observation, hints = load_row(self.rows[row])
        return self.rows[row].title, prepare(observation, [hints]).masked

    def judge(self, detector: Detector, rows: range) -> Arrays:
        found, identities = detector.judge_rows(self.rows, rows)
        some = self.rows[rows.start : rows.stop]
        labels = {"name": [row.name for row in some], "band": [row.band for row in some], "identity": identities}
        return vars(found) | {key: np.array(values) for key, values in labels.items()}


def image_set(lenses: Lenses) -> MockImages | TableImages:
    """Any of the forms that stages take."""
    if isinstance(lenses, str | Path):
        return MockImages(Catalogue(lenses)) if is_catalogue(lenses) else TableImages(read_lens_table(lenses))
    if isinstance(lenses, Mocks | Catalogue):
        return MockImages(lenses)
    rows = [row for row in lenses if isinstance(row, LensRow)] if isinstance(lenses, Sequence) else []
    if not rows or len(rows) < len(lenses):
        raise InputError(
            "Give mocks, a catalogue, or a lens table's path or rows. A detector itself takes bare images."
        )
    return TableImages(rows)

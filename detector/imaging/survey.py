"""Gravitational imaging of a set of lenses, and its result."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self
from zipfile import BadZipFile

import numpy as np

from detector.detection_table import FORMAT_VERSION as TABLE_VERSION
from detector.detection_table import MeasuredHalo, Verdict, Verdicts
from detector.detections import OK
from detector.imaging.detector import ImagingDetector, across_bands, detections_of
from detector.imaging.figure import plot_analysis
from detector.imaging.result import COLUMNS, ImageAnalysis
from detector.prepare.cutouts import identity_of
from simlens.lens_table import LensRow, read_lens_table
from simlens.mocks.result import Mocks
from simlens.observing.identity import content_of
from simlens.runtime.errors import InputError
from simlens.runtime.records import flattened, rebuilt
from simlens.runtime.results import Figure, Result
from simlens.runtime.shards import IN_MEMORY, Arrays, Shards
from simlens.runtime.storage import atomic, check_format
from simlens.runtime.tables import write_table

if TYPE_CHECKING:
    from astropy.table import Table

KIND, FORMAT_VERSION = "simlens imaging result", 1


@dataclass(frozen=True, repr=False)
class ImagingResult(Result, Sequence[ImageAnalysis]):
    """An `ImageAnalysis` for each image: its lens model, its best subhalo and its verdict. It can be indexed."""

    images: Sequence[ImageAnalysis]
    cosmology: str = "Planck15"

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: Any) -> Any:
        return replace(self, images=self.images[index]) if isinstance(index, slice) else self.images[index]

    @property
    def verdicts(self) -> Verdicts:
        """Imaging's own, with the mass of each subhalo that it detected."""
        return Verdicts([_verdict(one) for one in self.images])

    def __str__(self) -> str:
        failed = [one for one in self.images if one.status != OK]
        if len(failed) == len(self):
            return f"No image gave a result ({failed[0].title}: {failed[0].status.rstrip('.')})."
        return str(self.verdicts)

    def table(self) -> "Table":
        """The columns of `imaging.csv` that hold anything."""
        from astropy.table import Table

        rows = [{key: cell for key, cell in one.cells().items() if cell == cell} for one in self.images]
        table = Table(rows)
        return table[[column for column in COLUMNS if column in table.colnames]]

    def plot(self, image: int = 0) -> Figure:
        """Data, model, residuals, source, potential corrections and sensitivity of one image."""
        return plot_analysis(self.images[image])

    def write_table(self, path: str | Path) -> None:
        """Write `imaging.csv`."""
        rows = (one.cells() | {"format_version": TABLE_VERSION} for one in self.images)
        write_table(path, [*COLUMNS, "format_version"], rows)

    def save(self, path: str | Path) -> None:
        """Write everything, pictures included, as `imaging.npz`."""
        arrays: dict[str, Any] = {"format": KIND, "format_version": FORMAT_VERSION, "cosmology": self.cosmology}
        for number, one in enumerate(self.images):
            arrays |= flattened(one, f"{number}/")
        with atomic(path) as scratch, scratch.open("wb") as file:
            np.savez_compressed(file, allow_pickle=False, **arrays)

    @classmethod
    def load(cls, path: str | Path) -> Self:
        """Read an `imaging.npz`. `Verdicts.load` reads `imaging.csv`."""
        parts: dict[str, Arrays] = {}
        try:
            with Path(path).open("rb") as file, np.load(file) as stored:
                check_format(path, KIND, FORMAT_VERSION, stored["format"].item(), stored["format_version"].item())
                for key in stored:
                    number, _, name = key.rpartition("/")
                    parts.setdefault(number, {})[name] = stored[key]
            cosmology = parts.pop("")["cosmology"].item()
            return cls([rebuilt(ImageAnalysis, arrays) for arrays in parts.values()], cosmology)
        except InputError:
            raise
        except (OSError, EOFError, ValueError, KeyError, TypeError, BadZipFile):
            raise InputError(f"{path} is missing, or is not a whole {KIND}.") from None


def gravitational_imaging(
    lenses: Mocks | Sequence[LensRow] | str | Path,
    detector: ImagingDetector | None = None,
    *,
    search_subhaloes: bool = True,
    shards: Shards = IN_MEMORY,
) -> ImagingResult:
    """Model each image, and search it for a subhalo by Bayesian evidence. It takes about a minute an image.

    `lenses` are mocks, or a lens table's path or rows. `detector` holds the settings. Without `search_subhaloes`
    there are only the models and what could have been found.
    """
    imaging, keys = detector or ImagingDetector(), {"search_subhaloes": search_subhaloes, "cache": shards.cached}
    images = read_lens_table(lenses) if isinstance(lenses, str | Path) else lenses
    repeats = {} if isinstance(images, Mocks) else _repeats(images)

    def analysed(index: range) -> Arrays:
        image = images[index.start]
        if isinstance(image, Mocks):
            result = imaging.analyse(image.observation, **keys)
            return flattened(replace(result, name=image.names[0], identity=image.identities[0]))
        if fault := repeats.get(index.start):
            return flattened(imaging.refused(image, fault))
        return flattened(imaging.analyse_row(image, **keys))

    results = [rebuilt(ImageAnalysis, arrays) for arrays in shards.stream("imaging", len(images), 1, analysed)]
    return ImagingResult(across_bands(results), imaging.config.cosmology)


def _repeats(rows: Sequence[LensRow]) -> dict[int, str]:
    """The fault of each row that would count an earlier row's image again. Names that could be confused raise."""
    names, images, faults = dict[str, LensRow](), dict[str, LensRow](), {}
    for number, row in enumerate(rows):
        if (other := names.setdefault(row.name.casefold(), row)).name != row.name:
            raise InputError(
                f"{row.where}: the names {other.name} and {row.name} differ only by case, which FITS software "
                "ignores. Rename one, or spell both alike if they are one lens."
            )
        with suppress(InputError):
            if (other := images.setdefault(content_of(identity_of(row.load())), row)).name != row.name:
                faults[number] = f"{row.where}: it repeats the image of {other.name}, and a lens must count once."
    return faults


def _verdict(one: ImageAnalysis) -> Verdict:
    found, halo = detections_of(one), None
    if one.detected and one.candidate is not None:
        fitted = one.candidate.pseudo_jaffe
        halo = MeasuredHalo(fitted.log_mass, fitted.log_mass_error, *one.pixel(one.lens.centre).tolist())
    labels = {"band": one.band, "fingerprint": one.fingerprint, "identity": one.identity or None, "halo": halo}
    return Verdict(one.name, **labels, **{key: column.item() for key, column in vars(found).items()})  # type: ignore[arg-type]

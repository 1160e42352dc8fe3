"""Which detector a command's keys ask for, and which one suits a set of images."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import PlainValidator

from detector.detections import Detector, as_detector
from detector.imaging.detector import ImagingDetector
from detector.neural.detector import NeuralDetector, ThresholdSettings
from detector.neural.model import model_path
from simlens.runtime.errors import InputError
from simlens.runtime.seeds import Seed
from simlens.runtime.settings import fields_of, parse, settings
from simlens.runtime.user_parts import UserPart

IMAGING = "imaging"
"""The `model` that stands for gravitational imaging."""
REAL_MULTIPOLES = 0.01
"""What real lenses are taken to have."""


@dataclass(frozen=True)
class ImageKind:
    """What decides the default detector."""

    pixel_scale: float = 0.05
    multipoles: float = REAL_MULTIPOLES
    ideal: bool = False
    """Whether the images are mocks with an exact PSF, uncorrelated noise and no lens galaxy."""

    @property
    def suited_model(self) -> str:
        """The most sensitive shipped model that allows the multipoles, for Hubble's or Euclid's pixels."""
        if self.pixel_scale > 0.07:
            return "euclid_m2"
        return "m1" if self.multipoles == 0 else "m2" if self.multipoles <= REAL_MULTIPOLES else "m3"


def _model(value: Any) -> str | UserPart | None:
    if value is None or isinstance(value, UserPart):
        return value
    if isinstance(value, str | Path | int):
        return str(value)
    detector = as_detector(value)
    return UserPart(detector.name, detector.fingerprint, detector)


@settings
class DetectorSettings(ThresholdSettings):
    """Which detector, and where its threshold lies."""

    model: Annotated[Any, PlainValidator(_model)] = None
    """A shipped model, a model file, `imaging`, or your own detector. By default the shipped model that suits."""
    seed: Seed = 0

    def detector(self, kind: ImageKind, device: str | None = None, cosmology: str = "Planck15") -> Detector:
        """The one that these keys ask for, for images of this `kind`."""
        threshold = fields_of(self, ThresholdSettings)
        if isinstance(self.model, UserPart):
            usual = fields_of(ThresholdSettings(), ThresholdSettings)
            if given := [key for key in usual if threshold[key] != usual[key]]:
                raise InputError(f"{given[0]} cannot be set for your own detector, which has its own threshold.")
            return self.model.part
        if self.model == IMAGING:
            multipoles = max(kind.multipoles, REAL_MULTIPOLES)
            return ImagingDetector(device=device, seed=self.seed, cosmology=cosmology, multipoles=multipoles)
        threshold["conditions"] = self.conditions or ("ideal" if kind.ideal else "real")
        return NeuralDetector(self.model or kind.suited_model, device=device, **threshold)

    def model_files(self, kind: ImageKind) -> list[Path]:
        """The files that decide that detector's verdicts."""
        is_file = not isinstance(self.model, UserPart) and self.model != IMAGING
        return [model_path(self.model or kind.suited_model)] if is_file else []


def chosen(detector: Any, kind: ImageKind) -> Detector:
    """For a stage's `detector` argument: an object, anything that `model=` takes, or None for the default."""
    return parse(DetectorSettings, {"model": detector}).detector(kind)

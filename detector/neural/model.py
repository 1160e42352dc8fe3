"""A trained model and its file: plain tensors, its fit settings, what it is valid for, and its calibration."""

import hashlib
import json
import pickle
from dataclasses import asdict, dataclass, field
from importlib import resources
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import torch
from torch import Tensor, nn

from detector.detections import OK
from detector.fit.guess import LensFinder
from detector.fit.smooth import FitSettings
from detector.neural.calibration import Calibration
from detector.neural.faint import FaintHead
from detector.neural.features import Features, extract
from detector.neural.resnet import ResNet50
from simlens.errors import InputError
from simlens.observation import Observation
from simlens.settings import parse
from simlens.storage import atomic, check_format

KIND, FORMAT_VERSION = "simlens model", 1
Conditions = Literal["ideal", "real"]
"""`ideal` is an exact PSF and uncorrelated noise; `real` has the systematics that the model trained with."""
_LARGEST_SOURCE = 0.7
"""rms Einstein radii. Any galaxy can be fitted as a source that dwarfs its lens."""
_NETWORKS = "finder", "network", "faint"
_CANDIDATE = 1.5
"""The logit above which a fit is checked from other starts."""
_MOST_UNEXPLAINED, _BRIGHTEST_CENTRE = 0.2, 6.0


@dataclass(frozen=True)
class Validity:
    """The ranges within which a model's false-positive rate holds."""

    pixel_scale: tuple[float, float]
    psf_area: tuple[float, float]
    """1 / Σ psf², in pixels."""
    centre_offset: tuple[float, float]
    """Arcsec from the middle of the image."""
    einstein_radius: tuple[float, float]
    noise_correlation: tuple[float, float]
    signal_to_noise: tuple[float, float]

    def status(self, observation: Observation, features: Features) -> np.ndarray:
        """For each image, "ok" or the first reason why it can have no score."""

        def outside(value: Tensor, limits: tuple[float, float]) -> Tensor:
            return ~((value >= limits[0]) & (value <= limits[1]))

        radius, centre = features.parameters[:, 0].exp(), features.parameters[:, 4:6]
        room = (centre.new_tensor(observation.image.shape[:0:-1]) / 2 - centre.abs()).amin(1)
        faults = {
            "lens_light_present": observation.has_lens_light,
            "pixel_scale_not_validated": outside(observation.pixel_scale, self.pixel_scale),
            "psf_not_validated": outside(1 / observation.psf.square().sum((1, 2)), self.psf_area),
            "fit_failed": features.failed,
            "noise_too_correlated": outside(features.noise_correlation, self.noise_correlation),
            "signal_to_noise_too_low": features.signal_to_noise < self.signal_to_noise[0],
            "signal_to_noise_too_high": features.signal_to_noise > self.signal_to_noise[1],
            "off_centre": outside(features.expected_centre.norm(dim=1) * observation.pixel_scale, self.centre_offset),
            "einstein_radius_not_validated": outside(radius * observation.pixel_scale, self.einstein_radius),
            "ring_outside_image": room < radius,
            "light_at_centre": features.central_light > _BRIGHTEST_CENTRE,
            "not_a_lens": (features.source_radius > _LARGEST_SOURCE) | (features.unexplained > _MOST_UNEXPLAINED),
        }
        return np.select([fault.cpu().numpy() for fault in faults.values()], list(faults), OK)


@dataclass
class Model:
    """The networks, and everything needed to use them as they were trained."""

    finder: LensFinder
    network: ResNet50
    faint: FaintHead
    fit: FitSettings
    validity: Validity
    config: dict[str, Any]
    """Of the training run."""
    calibration: dict[Conditions, Calibration] = field(default_factory=dict)

    @torch.no_grad()
    def score(self, observation: Observation) -> tuple[np.ndarray, np.ndarray, Features]:
        """Logits (NaN unless the status is "ok"), statuses, and the first fits behind them.

        Most false positives are fits stuck in a false minimum. So a candidate is fitted again from other starts,
        and keeps the lowest score of the fits that are about as good as its first.
        """
        features = extract(observation, self.finder, self.fit)
        logits, status = self._logits(features), self.validity.status(observation, features)
        for restart in self.fit.restarts:
            if rows := np.flatnonzero((logits > _CANDIDATE) & (status == OK)).tolist():
                again = extract(observation[rows], self.finder, self.fit, restart)
                as_good = ~again.failed & (again.misfit < features.misfit[rows] + 1)
                logits[rows] = np.minimum(logits[rows], np.where(as_good.cpu().numpy(), self._logits(again), np.inf))
        return np.where(status == OK, logits, np.nan), status, features

    def save(self, path: str | Path) -> None:
        with atomic(path) as scratch:
            torch.save(self._contents(), scratch)

    @classmethod
    def load(cls, name: str | Path, device: torch.device) -> Self:
        """A shipped model by name, or a model file. Nothing in the file is ever executed."""
        path = model_path(name)
        try:
            contents = torch.load(path, map_location="cpu", weights_only=True)
        except (pickle.UnpicklingError, RuntimeError, EOFError, IndexError, KeyError, OSError):
            raise InputError(f"{path} is not a {KIND}: it is damaged, or holds more than plain tensors.") from None
        header = contents if isinstance(contents, dict) else {}
        check_format(path, KIND, FORMAT_VERSION, header.get("format"), header.get("format_version"))
        about = json.loads(contents["about"])
        with torch.random.fork_rng(devices=[]):
            finder, network, faint = LensFinder(), ResNet50(about["config"]["detector"]["width"]), FaintHead()
        for key, module in zip(_NETWORKS, (finder, network, faint), strict=True):
            module.to(device).eval().load_state_dict(contents[key])
        return cls(
            finder,
            network,
            faint,
            parse(FitSettings, about["fit"]),
            Validity(**{key: tuple(limits) for key, limits in about["validity"].items()}),
            about["config"],
            {key: Calibration(c["lenses"], tuple(c["top_scores"])) for key, c in about["calibration"].items()},
        )

    def digest(self) -> str:
        """A hash of all that decides a score or a status."""
        digest = hashlib.sha256(json.dumps([asdict(self.fit), asdict(self.validity)]).encode())
        for name in _NETWORKS:
            for tensor in _weights(getattr(self, name)).values():
                digest.update(tensor.numpy().tobytes())
        return digest.hexdigest()

    def _logits(self, features: Features) -> np.ndarray:
        return self.faint.reordered(self.network.logits(features), features).cpu().numpy()

    def _contents(self) -> dict[str, Any]:
        about = {
            "config": self.config,
            "fit": asdict(self.fit),
            "validity": asdict(self.validity),
            "calibration": {key: asdict(value) for key, value in self.calibration.items()},
        }
        header = {"format": KIND, "format_version": FORMAT_VERSION, "about": json.dumps(about)}
        return header | {name: _weights(getattr(self, name)) for name in _NETWORKS}


def model_path(name: str | Path) -> Path:
    """The file of a shipped model, or `name` itself."""
    shipped = {file.stem: file for file in Path(str(resources.files("detector.neural") / "models")).glob("*.pt")}
    path = shipped.get(str(name), Path(name))
    if not path.is_file():
        raise InputError(f"model={name} is neither a file nor a shipped model ({', '.join(sorted(shipped))}).")
    return path


def round_to_stored(module: nn.Module) -> None:
    """Round the weights as the file will, so that what is calibrated is what users load."""
    module.load_state_dict(_weights(module))


def _weights(module: nn.Module) -> dict[str, Tensor]:
    """Weight matrices in half precision, which halves the file."""
    return {
        key: (value.half() if value.ndim > 1 else value).cpu().contiguous()
        for key, value in module.state_dict().items()
    }

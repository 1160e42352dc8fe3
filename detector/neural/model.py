"""A trained model and its file: plain tensors, its fit settings, what it is valid for, and its calibration."""

import hashlib
import json
import pickle
from dataclasses import asdict, dataclass, field
from importlib import resources
from pathlib import Path
from typing import Any, Self, get_args

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from detector.calibration import Calibration, Conditions
from detector.detections import OK
from detector.fit.guess import LensFinder
from detector.neural.fit_settings import FitSettings
from detector.neural.networks import NETWORKS, Examples, Network, PixelNetwork
from detector.neural.staged_fit import StagedFit, StagedFitter
from detector.neural.validity import Validity
from simlens.observing.observation import Observation
from simlens.runtime.devices import full_precision
from simlens.runtime.errors import InputError
from simlens.runtime.storage import atomic, check_format

KIND, FORMAT_VERSION = "simlens model", 1
_NETWORKS = "finder", "network"
_BLEND = 0.15
"""Of score, over which the order passes from the ResNet to the matched filter."""


@dataclass
class Model:
    """The networks, and everything needed to use them as they were trained."""

    finder: LensFinder
    network: Network
    fit: FitSettings
    validity: Validity
    config: dict[str, Any]
    """Of the training run."""
    calibration: dict[Conditions, Calibration] = field(default_factory=dict)

    @property
    def fitter(self) -> StagedFitter:
        return StagedFitter(self.finder, self.fit)

    @torch.no_grad()
    @full_precision()
    def fit_inputs(self, observation: Observation) -> tuple[Examples, np.ndarray, StagedFit]:
        """What the network is to read, the statuses, and the fits. For raw pixels a fit gives only status and place."""
        if isinstance(self.network, PixelNetwork):
            fits, inputs = self.fitter(observation, thorough=False), self.network.inputs(observation)
        else:
            fits = self.fitter(observation)
            inputs = self.network.inputs(fits)
        return inputs, self.validity.status(observation, fits), fits

    @torch.no_grad()
    @full_precision()
    def logits(self, inputs: Examples) -> np.ndarray:
        return self.network(inputs).cpu().numpy()

    def score(self, observation: Observation) -> tuple[np.ndarray, np.ndarray, StagedFit]:
        """Scores (NaN unless the status is "ok"), statuses, and the fits behind them.

        The ResNet hardly tells a blind lens from a sensitive one that is clearly smooth. So below the lowest score
        that could be a threshold, the matched filter sets the order. That changes no verdict.
        """
        inputs, status, fits = self.fit_inputs(observation)
        scores = self.logits(inputs)
        if not isinstance(self.network, PixelNetwork):
            floor = min(calibration.top_scores[-1] for calibration in self.calibration.values())
            doubt = functional.softplus(-fits.features.ring_odds).asinh().cpu().numpy()
            scores = np.maximum(scores, floor) - doubt * ((floor - scores) / _BLEND).clip(0, 1)
        return np.where(status == OK, scores, np.nan), status, fits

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
        try:
            return cls._of(contents, device)
        except (KeyError, TypeError, ValueError, AttributeError, RuntimeError) as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else "its parts do not fit together"
            raise InputError(f"{path} is a damaged {KIND}: {cause}.") from None

    @classmethod
    def _of(cls, contents: dict[str, Any], device: torch.device) -> Self:
        about = json.loads(contents["about"])
        kind = about["config"]["detector"]
        calibrations = {key: about["calibration"][key] for key in get_args(Conditions)}
        with torch.random.fork_rng(devices=[]):
            finder, network = LensFinder(), NETWORKS[kind["input"]](kind["width"])
        for key, module in zip(_NETWORKS, (finder, network), strict=True):
            module.to(device).eval().load_state_dict(contents[key])
        return cls(
            finder,
            network,
            FitSettings.from_stored(about["fit"]),
            Validity(**{key: limits and tuple(limits) for key, limits in about["validity"].items()}),
            about["config"],
            {key: Calibration(one["lenses"], tuple(one["top_scores"])) for key, one in calibrations.items()},
        )

    def digest(self) -> str:
        """A hash of all that decides a score or a status."""
        digest = hashlib.sha256(json.dumps([self.fit.stored(), asdict(self.validity)]).encode())
        for name in _NETWORKS:
            for tensor in _weights(getattr(self, name)).values():
                digest.update(tensor.numpy().tobytes())
        return digest.hexdigest()

    def _contents(self) -> dict[str, Any]:
        about = {
            "config": self.config,
            "fit": self.fit.stored(),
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

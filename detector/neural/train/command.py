"""The `train` command: the lens finder, the ResNet-50, then the thresholds."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from detector.detections import OK
from detector.fit.guess import LensFinder
from detector.neural.calibration import Calibration, Conditions, plot_calibrations, threshold_error
from detector.neural.model import Model, model_path, round_to_stored
from detector.neural.networks import NETWORKS
from detector.neural.train import finder_examples, subhalo_examples
from detector.neural.train.images import BLOCK, TrainingImages
from detector.neural.train.module import Dataset, Stored, Task, TrainerSettings
from detector.neural.train.settings import TrainSettings, parse_recipe
from detector.neural.train.subhalo_examples import Fitted, Raw
from detector.neural.train.trainer import NetworkTrainer, check_devices
from detector.neural.validity import Validity
from simlens.mocks.catalogue import Catalogue
from simlens.observing.observation import Observation
from simlens.runtime.devices import choose_device
from simlens.runtime.errors import InputError
from simlens.runtime.runs import Run, open_run, recorded_config
from simlens.runtime.shards import Arrays
from simlens.sources.build import load_library

_SHARD = 2 * BLOCK
_FINDER_VALIDATION = 2_000


def train(**keys: Any) -> Path:
    """Train and calibrate a detector, and give the path of its model file. Keywords: `TrainSettings`."""
    training = Training(parse_recipe(keys))
    config = training.config
    inputs = [*config.input_files(), *([model_path(config.start_from)] if config.start_from else [])]
    with open_run("train", config, [*inputs, *([Path(config.input)] if config.input else [])]) as run:
        if not run.finished("model.pt"):
            training.complete(run)
        return run.path / "model.pt"


class Training:
    """A model in the making, and the stages that make it."""

    def __init__(self, config: TrainSettings) -> None:
        catalogue = None if config.input is None else Catalogue(config.input)
        self.config = config = config if catalogue is None else _following(config, catalogue)
        if config.lens_light != "subtracted":
            raise InputError("Training covers images both with and without the lens galaxy: leave lens_light out.")
        self.device, kind = choose_device(config.device), config.detector
        check_devices(config.trainer, self.device)
        self.images = TrainingImages(config, load_library(config.sources), catalogue)
        torch.manual_seed(config.seed)
        finder, network = LensFinder(), NETWORKS[kind.input](kind.width)
        if config.start_from is not None:
            start = Model.load(config.start_from, self.device)
            finder, same = (
                start.finder,
                all(start.config["detector"][k] == getattr(kind, k) for k in ("input", "width")),
            )
            network = start.network if same else network
        fit = kind.fit.adapted(config.multipoles, config.camera().pixel_scale)
        validity = Validity.trained_on(config, any_size=kind.input == "residuals")
        self.model = Model(finder, network, fit, validity, recorded_config(config))

    def complete(self, run: Run) -> None:
        config, model, losses = self.config, self.model, {}
        network_trainer = NetworkTrainer(run, self.device, config.seed, config.logger)
        if config.start_from is None:
            task = Task("finder", model.finder, finder_examples.loss, finder_examples.mirror, "thumbnail")
            trainer = TrainerSettings(
                max_epochs=config.finder_epochs,
                batch_size=max(128, 2 * config.trainer.devices),
                learning_rate=5e-3,
                precision=config.trainer.precision,
                devices=config.trainer.devices,
            )
            losses["finder"] = network_trainer.learn(task, partial(self.finder_examples, run), trainer)
            round_to_stored(model.finder)
        task = Task("resnet", model.network, subhalo_examples.loss, subhalo_examples.mirror, model.network.picture)
        losses["resnet"] = network_trainer.learn(task, partial(self.network_examples, run), config.trainer)
        round_to_stored(model.network)

        counts: dict[Conditions, int] = {"ideal": config.images.calibration, "real": config.images.real_calibration}
        thresholds = {conditions: self._calibrate(run, conditions, count) for conditions, count in counts.items()}
        model.save(run.path / "model.pt")
        run.save_figure("calibration", plot_calibrations(model.calibration))
        run.save_summary({"validation_loss": losses, "calibration": thresholds})
        run.shards.discard()

    def finder_examples(self, run: Run) -> tuple[Dataset, Dataset]:
        counts, shard = self.config.images, partial(finder_examples.examples, self.images, self.device)
        training = run.shards.gather("finder-train", counts.finder, _SHARD, partial(shard, "train"))
        validation = min(counts.validation, _FINDER_VALIDATION)
        return Stored(training), Stored(
            run.shards.gather("finder-validation", validation, _SHARD, partial(shard, "validation"))
        )

    def network_examples(self, run: Run) -> tuple[Dataset, Dataset]:
        counts, images = self.config.images, self.images
        if self.config.detector.input == "pixels":
            return Raw(images, "train", counts.training), Raw(images, "validation", counts.validation)
        shard = partial(subhalo_examples.fitted_examples, images, self.model.fitter, self.device)
        return (
            Fitted(run.shards.gather("fits-train", counts.training, _SHARD, partial(shard, "train"))),
            Fitted(run.shards.gather("fits-validation", counts.validation, _SHARD, partial(shard, "validation"))),
        )

    def smooth_lenses(self, conditions: Conditions, rows: range) -> Arrays:
        """One shard of a calibration: what the network reads, each lens's galaxy, and whether it can have a score."""
        batches = list(self.images.mocks(conditions, "validation", np.array(rows), self.device))
        inputs, status, _ = self.model.fit_inputs(Observation.join([mocks.observation for mocks in batches]))
        galaxy = torch.cat([mocks.scene.source.galaxy for mocks in batches])
        return subhalo_examples.as_arrays(inputs | {"galaxy": galaxy}) | {"scored": status == OK}

    def _calibrate(self, run: Run, conditions: Conditions, count: int) -> dict[str, Any]:
        scores, galaxies = [], []
        for shard in run.shards.stream(
            f"calibration-{conditions}", count, _SHARD, partial(self.smooth_lenses, conditions)
        ):
            logits = self.model.logits({key: torch.from_numpy(values).to(self.device) for key, values in shard.items()})
            scores.append(np.where(shard["scored"], logits, np.nan))
            galaxies.append(shard["galaxy"])
        score = np.concatenate(scores)
        calibration = self.model.calibration[conditions] = Calibration.of(score)
        return {
            "lenses": count,
            "without_score": int(np.isnan(score).sum()),
            "threshold_at_1e-4": calibration.threshold(1e-4),
            "threshold_error": threshold_error(score, np.concatenate(galaxies), 1e-4),
            "above_threshold": int((score > calibration.threshold(1e-4)).sum()),
        }


def _following(config: TrainSettings, catalogue: Catalogue) -> TrainSettings:
    """`config` with the sky of `catalogue`, so that the other stages draw the same kind of lens."""
    stored = catalogue.config
    if stored.split != "train":
        raise InputError(
            f"{catalogue.path} holds {stored.split} galaxies, which never enter training: mock it with split=train."
        )
    if stored.subhaloes != "training" or not 0 < stored.training.share < 1 or len(catalogue) < 16:
        raise InputError(
            f"{catalogue.path} needs 16 or more images, with and without subhaloes: mock it with subhaloes=training."
        )
    sky = catalogue.sky(config, TrainSettings(), free=("seed", "sources", "systematics", "lens_light"))
    images = replace(config.images, training=len(catalogue))
    return replace(config, **sky, sources=config.sources or stored.sources, training=stored.training, images=images)

"""The `train` command: the lens finder, the ResNet-50, then the thresholds."""

import os
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from detector.calibration import Calibration, Conditions, plot_calibrations, threshold_error
from detector.detections import OK
from detector.fit.guess import LensFinder
from detector.neural.model import Model, model_path, round_to_stored
from detector.neural.networks import NETWORKS
from detector.neural.train import finder_examples, subhalo_examples
from detector.neural.train.example_sets import ArrayExamples, ExampleSet
from detector.neural.train.images import BLOCK, TrainingImages
from detector.neural.train.lightning_setup import check_devices
from detector.neural.train.module import Objective
from detector.neural.train.settings import TrainerSettings, TrainSettings, parse_recipe
from detector.neural.train.subhalo_examples import FittedExamples, PixelExamples
from detector.neural.train.trainer import NetworkTrainer
from detector.neural.train.wandb_logger import wandb_run
from detector.neural.validity import Validity
from simlens.mocks.catalogue import Catalogue
from simlens.runtime.devices import batch_size, choose_device
from simlens.runtime.errors import InputError
from simlens.runtime.runs import Run, open_run, recorded_config
from simlens.runtime.shards import Arrays
from simlens.sources.build import load_library
from simlens.sources.library import Split

_FINDER_VALIDATION = 2_000


def train(**keys: Any) -> Path:
    """Train and calibrate a detector, and give the path of its model file. Keywords: `TrainSettings`."""
    training = Training(parse_recipe(keys))
    config = training.config
    inputs = [*config.input_files(), *([model_path(config.start_from)] if config.start_from else [])]
    inputs += [Path(config.input)] if config.input else []
    # Tasks of one job that share a folder wait for the one that trains. Were they to fail, SLURM could end the job.
    with open_run("train", config, inputs, wait=os.environ.get("SLURM_NTASKS", "1") != "1") as run:
        if not run.finished("model.pt"):
            with wandb_run(run, recorded_config(config)) if config.logger == "wandb" else nullcontext() as logged:
                training.complete(run, NetworkTrainer(run, training.device, config.seed, logged))
        return run.path / "model.pt"


class Training:
    """A model in the making, and the stages that make it."""

    def __init__(self, config: TrainSettings) -> None:
        catalogue = None if config.input is None else Catalogue(config.input)
        self.config = config = config if catalogue is None else _with_sky_of(config, catalogue)
        if config.lens_light != "subtracted":
            raise InputError("Training covers images both with and without the lens galaxy: leave lens_light out.")
        self.device, kind = choose_device(config.device), config.detector
        check_devices(config.trainer, self.device)
        self.shard_size = BLOCK * batch_size(self.device, cpu=2, gpu=40)
        self.images = TrainingImages(config, load_library(config.sources), catalogue)
        torch.manual_seed(config.seed)
        finder, network = LensFinder(), NETWORKS[kind.input](kind.width)
        if config.start_from is not None:
            start = Model.load(config.start_from, self.device)
            finder, its_kind = start.finder, start.config["detector"]
            if (its_kind["input"], its_kind["width"]) == (kind.input, kind.width):
                network = start.network
        fit = kind.fit.adapted(config.multipoles, config.camera().pixel_scale)
        validity = Validity.trained_on(config, any_size=kind.input == "residuals")
        self.model = Model(finder, network, fit, validity, recorded_config(config))

    def complete(self, run: Run, trainer: NetworkTrainer) -> None:
        """Run every stage that is not yet finished, and store the model."""
        config, model, losses = self.config, self.model, {}
        if config.start_from is None:
            finder = Objective("finder", model.finder, finder_examples.loss, finder_examples.mirror, "thumbnail")
            finder_settings = TrainerSettings(
                max_epochs=config.finder_epochs,
                batch_size=max(128, 2 * config.trainer.devices),
                learning_rate=5e-3,
                precision=config.trainer.precision,
                devices=config.trainer.devices,
            )
            losses["finder"] = trainer.train(finder, partial(self._finder_sets, run), finder_settings)
            round_to_stored(model.finder)
        losses["resnet"] = self.train_resnet(run, trainer)
        round_to_stored(model.network)

        counts: dict[Conditions, int] = {"ideal": config.images.calibration, "real": config.images.real_calibration}
        thresholds = {conditions: self._calibrate(run, conditions, count) for conditions, count in counts.items()}
        model.save(run.path / "model.pt")
        run.save_figure("calibration", plot_calibrations(model.calibration))
        run.save_summary({"validation_loss": losses, "calibration": thresholds})
        run.shards.discard()

    def train_resnet(self, run: Run, trainer: NetworkTrainer) -> float:
        """Train the network that gives the scores, and give its validation loss."""
        network = self.model.network
        resnet = Objective("resnet", network, subhalo_examples.loss, subhalo_examples.mirror, network.picture)
        return trainer.train(resnet, partial(self._resnet_sets, run), self.config.trainer)

    def _finder_sets(self, run: Run) -> tuple[ExampleSet, ExampleSet]:
        counts, shard = self.config.images, partial(finder_examples.examples, self.images, self.device)

        def gathered(split: Split, count: int) -> ExampleSet:
            return ArrayExamples(run.shards.gather(f"finder-{split}", count, self.shard_size, partial(shard, split)))

        return gathered("train", counts.finder), gathered("validation", min(counts.validation, _FINDER_VALIDATION))

    def _resnet_sets(self, run: Run) -> tuple[ExampleSet, ExampleSet]:
        counts = self.config.images
        shard = partial(subhalo_examples.fitted_examples, self.images, self.model.fitter, self.device)

        def examples(split: Split, count: int) -> ExampleSet:
            if self.config.detector.input == "pixels":
                return PixelExamples(self.images, split, count)
            return FittedExamples(run.shards.gather(f"fits-{split}", count, self.shard_size, partial(shard, split)))

        return examples("train", counts.training), examples("validation", counts.validation)

    def _smooth_lenses(self, conditions: Conditions, rows: range) -> Arrays:
        """One shard of a calibration: what the network reads, each lens's galaxy, and whether it can have a score."""
        drawn = self.images.draw(conditions, "validation", np.array(rows), self.device)
        inputs, status, _ = self.model.fit_inputs(drawn.observation)
        return subhalo_examples.as_arrays(inputs | {"galaxy": drawn.galaxy}) | {"scored": status == OK}

    def _calibrate(self, run: Run, conditions: Conditions, count: int) -> dict[str, Any]:
        scores, galaxies = [], []
        for shard in run.shards.stream(
            f"calibration-{conditions}", count, self.shard_size, partial(self._smooth_lenses, conditions)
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


def _with_sky_of(config: TrainSettings, catalogue: Catalogue) -> TrainSettings:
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

"""The `train` command: the lens finder, the ResNet on its blind fits, the faint head, then the thresholds."""

from dataclasses import field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import numpy as np
import torch
from pydantic import Field

from detector.fit.guess import LOCATOR_RANGE, LensFinder
from detector.fit.smooth import FitSettings
from detector.neural import guess_training, subhalo_training
from detector.neural.calibration import Calibration, threshold_error
from detector.neural.faint import FaintHead
from detector.neural.lightning_fit import Task, TrainerSettings, learn
from detector.neural.model import Conditions, Model, Validity, model_path, round_to_stored
from detector.neural.resnet import ResNet50
from simlens.errors import InputError
from simlens.generator import MockGenerator, SkySettings, fields_of
from simlens.parallel import choose_device
from simlens.populations import Population
from simlens.render import Systematics
from simlens.runs import Arrays, Run, RunSettings, open_run, recorded_config
from simlens.settings import Count, PathText, parse, settings
from simlens.sources.build import load_library
from simlens.sources.library import Split
from simlens.subhaloes import TrainingHaloes

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_SHARD = 200
_FIRST_INDEX = {
    "guess": 0,
    "fits": 10**8,
    "ideal": 2 * 10**8,
    "real": 3 * 10**8,
    "locate": 4 * 10**8,
    "faint": 5 * 10**8,
}
"""Each use has its own mocks, so that no fit starts from a guess that was memorised."""
_FAINT_HALOES = TrainingHaloes(count=(1, 1), v_max=(50, 100), r_max=(4, 14), distance=(0.7, 1.3))
_FAINT_TRAINER = TrainerSettings(max_epochs=30, learning_rate=0.03)
AtLeast16 = Annotated[int, Field(ge=16, le=10**8)]


@settings
class NetworkSettings:
    """The ResNet-50 on the fit's residuals."""

    width: Annotated[int, Field(ge=1, le=256)] = 16
    fit: FitSettings = field(default_factory=FitSettings)
    """Its `multipoles` follow the run's."""


@settings
class ImageCounts:
    """How many mocks each stage draws."""

    guess: AtLeast16 = 80_000
    training: AtLeast16 = 50_000
    validation: AtLeast16 = 2_000
    calibration: AtLeast16 = 30_000
    real_calibration: AtLeast16 = 10_000


@settings
class TrainSettings(SkySettings, RunSettings):
    """Keys of `simlens train`."""

    population: Population = field(default_factory=lambda: Population(model="wide"))
    training: TrainingHaloes = field(
        default_factory=lambda: TrainingHaloes(share=0.6, v_max=(35, 158), r_max=(1.5, 24))
    )
    systematics: Systematics = field(
        default_factory=lambda: Systematics(noise_correlation=0.4, psf_variation=0.15, psf_error=0.1)
    )
    """Every third shard of training images has these, with any noise correlation up to the one given."""
    detector: NetworkSettings = field(default_factory=NetworkSettings)
    images: ImageCounts = field(default_factory=ImageCounts)
    trainer: TrainerSettings = field(default_factory=TrainerSettings)
    guess_epochs: Count = 6
    start_from: PathText | None = None
    """A model whose lens finder is kept, and whose ResNet is the starting point."""
    logger: Literal["csv", "wandb"] = "csv"


def train(**keys: Any) -> Path:
    """Train and calibrate a detector, and give the path of its model file. Keywords: `TrainSettings`."""
    config = parse(TrainSettings, keys)
    training = _Training(config)
    start = [] if config.start_from is None else [model_path(config.start_from)]
    with open_run("train", config, [*config.input_files(), *start]) as run:
        if not run.finished("model.pt"):
            training.complete(run)
        return run.path / "model.pt"


class _Training:
    def __init__(self, config: TrainSettings) -> None:
        self.config, self.device = config, choose_device(config.device)
        self.library = load_library(config.sources)
        self.fit = replace(config.detector.fit, multipoles=config.multipoles)
        if config.lens_light == "present":
            raise InputError("The detector reads images whose lens light is gone: use lens_light=subtracted.")
        torch.manual_seed(config.seed)
        self.finder, self.network = LensFinder(), ResNet50(config.detector.width)
        self.faint = FaintHead()
        if config.start_from is not None:
            start = Model.load(config.start_from, self.device)
            if start.config["detector"]["width"] != config.detector.width:
                raise InputError(
                    f"start_from={config.start_from} needs detector.width={start.config['detector']['width']}."
                )
            self.finder, self.network = start.finder, start.network

    def complete(self, run: Run) -> None:
        config, counts, losses = self.config, self.config.images, {}
        if config.start_from is None:
            task = Task("guesser", self.finder.guesser, guess_training.loss, guess_training.mirror)
            trainer = replace(config.trainer, max_epochs=config.guess_epochs, learning_rate=5e-3)
            losses["guesser"] = self._learn(run, task, "guess", counts.guess, trainer)
            self.finder.locator.load_state_dict(self.finder.guesser.state_dict())
            task, trainer = replace(task, name="locator", network=self.finder.locator), replace(trainer, max_epochs=3)
            losses["locator"] = self._learn(run, task, "locate", counts.guess // 2, trainer)
        task = Task("resnet", self.network, subhalo_training.loss, subhalo_training.mirror)
        losses["resnet"] = self._learn(run, task, "fits", counts.training, config.trainer)
        task = Task("faint", self.faint, subhalo_training.faint_loss, lambda batch, diagonal: batch)
        losses["faint"] = self._learn(run, task, "faint", counts.training // 10, _FAINT_TRAINER)

        model = Model(self.finder, self.network, self.faint, self.fit, self._validity(), recorded_config(config))
        thresholds = {}
        sizes: dict[Conditions, int] = {"ideal": counts.calibration, "real": counts.real_calibration}
        for conditions, count in sizes.items():
            smooth = run.gather(
                f"calibration-{conditions}", count, _SHARD, partial(self._smooth_scores, model, conditions)
            )
            model.calibration[conditions] = Calibration.of(smooth["score"])
            thresholds[conditions] = {
                "lenses": count,
                "without_score": int(np.isnan(smooth["score"]).sum()),
                "threshold_at_1e-4": model.calibration[conditions].threshold(1e-4),
                "threshold_error": threshold_error(smooth["score"], smooth["galaxy"], 1e-4),
            }
        model.save(run.path / "model.pt")
        run.save_figure("calibration", _plot_calibration(model))
        run.save_summary({"validation_loss": losses, "calibration": thresholds})
        run.discard_shards()

    def _learn(self, run: Run, task: Task, use: str, count: int, trainer: TrainerSettings) -> float:
        training = run.gather(f"{use}-train", count, _SHARD, partial(self._examples, use, "train"))
        validation = run.gather(
            f"{use}-validation",
            self.config.images.validation,
            _SHARD,
            partial(self._examples, use, "validation"),
        )
        loss = learn(task, (training, validation), trainer, run, self.device, self.config.seed, self.config.logger)
        round_to_stored(task.network)
        return loss

    def _examples(self, use: str, split: Split, items: range) -> Arrays:
        real, indices = items.start // _SHARD % 3 == 2, _shifted(items, use)
        if use == "fits":
            return subhalo_training.examples(self._generator(split, real, items), indices, self.finder, self.fit)
        if use == "faint":
            generator = self._generator(split, False, items, training=_FAINT_HALOES)
            return subhalo_training.faint_examples(generator, indices, self.finder, self.fit, self.network)
        # A thumbnail shows neither subpixel detail nor the image's edge.
        camera = self.config.camera()
        changes: dict[str, Any] = {"size": None}
        changes["instrument"] = replace(camera, supersampling=1, size=max(8, round(4.8 / camera.pixel_scale)))
        if use == "locate":
            changes["population"] = replace(self.config.population, centre_offset=(0, LOCATOR_RANGE))
        return guess_training.examples(self._generator(split, real, items, **changes), indices)

    def _smooth_scores(self, model: Model, conditions: Conditions, items: range) -> Arrays:
        mocks = self._generator("validation", conditions == "real", items, subhaloes="none")(
            _shifted(items, conditions)
        )
        return {"score": model.score(mocks.observation)[0], "galaxy": mocks.scene.source.galaxy.numpy()}

    def _generator(self, split: Split, real: bool, items: range, **changes: Any) -> MockGenerator:
        systematics = Systematics()
        if real:
            level = np.random.default_rng([self.config.seed, items.start]).random()
            systematics = replace(
                self.config.systematics, noise_correlation=level * self.config.systematics.noise_correlation
            )
        own: dict[str, Any] = {
            "split": split,
            "subhaloes": "training",
            "training": self.config.training,
            "systematics": systematics,
        }
        return MockGenerator(
            device=self.device, library=self.library, **fields_of(self.config, SkySettings) | own | changes
        )

    def _validity(self) -> Validity:
        """The training ranges, widened by the errors with which the fit measures them."""
        camera, population = self.config.camera(), self.config.population.resolved()
        assert population.einstein_radius and population.signal_to_noise
        area = 1 / float(camera.kernel.square().sum())
        return Validity(
            pixel_scale=(0.97 * camera.pixel_scale, 1.03 * camera.pixel_scale),
            psf_area=(0.6 * area, 1.7 * area),
            centre_offset=(0.0, 0.6 * LOCATOR_RANGE),
            einstein_radius=(0.8 * population.einstein_radius[0], 1.2 * population.einstein_radius[1]),
            noise_correlation=(0.0, self.config.systematics.noise_correlation + 0.1),
            signal_to_noise=(0.5 * population.signal_to_noise[0], 1.2 * population.signal_to_noise[1]),
        )


def _shifted(items: range, use: str) -> range:
    return range(items.start + _FIRST_INDEX[use], items.stop + _FIRST_INDEX[use])


def _plot_calibration(model: Model) -> "Figure":
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.subplots()
    rates = np.geomspace(1e-5, 0.005, 50)
    for (conditions, calibration), colour in zip(model.calibration.items(), ("C0", "C1"), strict=True):
        shares = np.arange(1, len(calibration.top_scores) + 1) / calibration.lenses
        axes.step(
            calibration.top_scores,
            shares,
            color=colour,
            label=f"{conditions}: {calibration.lenses:,} smooth lenses",
        )
        axes.plot([calibration.threshold(rate) for rate in rates], rates, "--", color=colour)
    axes.set(
        yscale="log",
        xlabel="Threshold (logit)",
        ylabel="False-positive rate",
        title="Measured, and the fitted tail",
    )
    axes.legend()
    return figure

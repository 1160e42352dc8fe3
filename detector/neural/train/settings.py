"""The keys of `simlens train`."""

from dataclasses import asdict, field
from functools import reduce
from importlib import resources
from pathlib import Path
from typing import Annotated, Any, Literal

import yaml
from pydantic import BeforeValidator, Field

from detector.neural.fit_settings import FitSettings, with_field_names
from detector.neural.networks import Input
from simlens.dark_matter.subhaloes import TrainingHaloes
from simlens.mocks.populations import Population
from simlens.mocks.settings import SkySettings
from simlens.observing.render import Systematics
from simlens.runtime.errors import InputError
from simlens.runtime.runs import RunSettings
from simlens.runtime.settings import Count, NonNegative, PathText, Positive, parse, settings

AtLeast16 = Annotated[int, Field(ge=16, le=10**8)]


@settings
class NetworkSettings:
    """The ResNet-50."""

    input: Input = "residuals"
    width: Annotated[int, Field(ge=1, le=256)] = 8
    fit: Annotated[FitSettings, BeforeValidator(with_field_names)] = field(default_factory=FitSettings)
    """Its `multipoles` follow the run's, and its cells the instrument's pixels."""


@settings
class ImageCounts:
    """How many mocks each stage draws."""

    finder: AtLeast16 = 160_000
    training: AtLeast16 = 30_000
    validation: AtLeast16 = 1_000
    calibration: AtLeast16 = 50_000
    real_calibration: AtLeast16 = 6_000


@settings
class TrainerSettings:
    """The optimiser is AdamW."""

    max_epochs: Count = 8
    batch_size: Annotated[int, Field(ge=2)] = 256
    """Over all devices together."""
    learning_rate: Positive | None = 3e-3
    """None takes the best of a short sweep."""
    weight_decay: NonNegative = 0.05
    schedule: Literal["one_cycle", "plateau"] = "one_cycle"
    """`plateau` decays the rate after `patience` epochs without a new best loss, and stops after 3 idle decays."""
    patience: Count = 10
    precision: Literal["32-true", "bf16-mixed", "16-mixed"] | None = None
    """By default `bf16-mixed` on a GPU that has it, else `32-true`."""
    devices: Count = 1
    """GPUs, or CPU processes. More than one train by DDP."""


@settings
class TrainSettings(SkySettings, RunSettings):
    """Keys of `simlens train`."""

    input: PathText | None = None
    """A catalogue of training images, which then decides the sky and `images.training`."""
    population: Population = field(default_factory=lambda: Population(model="wide"))
    training: TrainingHaloes = field(
        default_factory=lambda: TrainingHaloes(share=0.33, count=(1, 2), v_max=(35, 158), r_max=(1.5, 24))
    )
    systematics: Systematics = field(
        default_factory=lambda: Systematics(
            noise_correlation=0.4, psf_variation=0.2, psf_error=0.1, galaxy_structure=0.15
        )
    )
    """Of the `real` conditions, with any noise correlation up to the one given."""
    learn_systematics: bool = True
    """Whether a third of the training images are observed under those conditions."""
    detector: NetworkSettings = field(default_factory=NetworkSettings)
    images: ImageCounts = field(default_factory=ImageCounts)
    trainer: TrainerSettings = field(default_factory=TrainerSettings)
    finder_epochs: Count = 5
    start_from: PathText | None = None
    """A model whose lens finder is kept, and whose ResNet is the starting point if it is of the same kind."""
    logger: Literal["csv", "wandb"] = "csv"


def parse_recipe(keys: dict[str, Any]) -> TrainSettings:
    """As on the command line: `detector` may name a recipe, and a group of keys changes only those that it gives."""
    layers = [asdict(TrainSettings()), keys]
    if isinstance(name := keys.get("detector"), str):
        recipes = {Path(file.name).stem: file for file in (resources.files("simlens.conf") / "detector").iterdir()}
        if name not in recipes:
            raise InputError(f"detector={name} is not one of {', '.join(sorted(recipes))}.")
        layers[1:] = yaml.safe_load(recipes[name].read_bytes()), {k: v for k, v in keys.items() if k != "detector"}
    return parse(TrainSettings, reduce(_merged, layers))


def _merged(old: Any, new: Any) -> Any:
    if isinstance(old, dict) and isinstance(new, dict):
        return old | {key: _merged(old.get(key), value) for key, value in new.items()}
    return new

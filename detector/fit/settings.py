"""What a user may choose about the modeller."""

from typing import Annotated, Literal

from pydantic import Field

from simlens.runtime.settings import PathText, settings


@settings
class ModelSettings:
    """The smooth model, and how hard the modeller works on it."""

    effort: Literal["quick", "normal", "thorough"] = "normal"
    """More effort tries more starts, and keeps more pixels apart."""
    cosmology: PathText = "Planck15"

"""The stages of a model's fit, and when each of them runs."""

from dataclasses import asdict, field, replace
from typing import Annotated, Any, Self

from pydantic import Field
from torch import Tensor

from detector.fit.smooth import Stage
from detector.neural.features import Features
from simlens.runtime.settings import Count, parse, settings

_STAGES = "quick", "second", "fine", "multistart", "final"
_STORED_KEYS = {"multistart": "race"}
_TINY, _SMALL, _MEDIUM = (80, 24, 16), (144, 44, 32), (176, 64, 56)
_LARGE, _LARGEST = (240, 88, 112), (256, 112, 128)


def _stage(cells: tuple[int, int, int], source_size: int, steps: int, loosening: float) -> Stage:
    return Stage(cells=cells, source_size=source_size, steps=steps, loosening=loosening)


def with_field_names(values: Any) -> Any:
    """The keys of a model file, which a recipe may use too, as the fields of `FitSettings`."""
    names = {stored: key for key, stored in _STORED_KEYS.items()}
    return {names.get(key, key): value for key, value in values.items()} if isinstance(values, dict) else values


@settings
class Limits:
    """A fit beyond any of these is in doubt. See `Features`."""

    log_odds: float
    misfit: float

    def exceeded(self, features: Features) -> Tensor:
        return features.failed | (features.log_odds > self.log_odds) | (features.misfit > self.misfit)


@settings
class FitSettings:
    """A trained model holds the settings of the fit that it learned from."""

    multipoles: Annotated[float, Field(ge=0, le=0.1)] = 0.0
    """The largest multipole amplitude that the smooth lens may have."""
    quick: tuple[Stage, ...] = (_stage(_TINY, 8, 2, 1), _stage(_SMALL, 12, 2, 0.2))
    """For every image, from the likeliest guess."""
    second: tuple[Stage, ...] = (_stage(_MEDIUM, 14, 2, 0.2),)
    """Goes on from there, for a fit beyond the `suspect` limits."""
    fine: tuple[Stage, ...] = (_stage(_LARGE, 20, 1, 0.1),)
    """And from there, for one that still is."""
    multistart: tuple[Stage, ...] = (_stage(_SMALL, 12, 4, 1),)
    """From each of the other guesses, for a fine fit beyond the `restart` limits."""
    final: tuple[Stage, ...] = (_stage(_MEDIUM, 15, 3, 0.2), _stage(_LARGEST, 25, 1, 0.1))
    """Goes on from the best of those."""
    suspect: Limits = field(default_factory=lambda: Limits(log_odds=2, misfit=7))
    restart: Limits = field(default_factory=lambda: Limits(log_odds=4, misfit=7))
    probes: Count = 10
    """Noise vectors that normalise the matched filter. All but the quick fit have twice as many."""

    def stored(self) -> dict[str, Any]:
        """As plain values, under the keys of the model file."""
        return {_STORED_KEYS.get(key, key): value for key, value in asdict(self).items()}

    @classmethod
    def from_stored(cls, values: dict[str, Any]) -> Self:
        return parse(cls, with_field_names(values))

    def adapted(self, multipoles: float, pixel_scale: float) -> Self:
        """For other multipoles, and with fewer blocks of pixels where these are larger than Hubble's."""

        def thinned(stage: Stage) -> Stage:
            blocks, split, pieces = stage.cells
            return replace(stage, cells=(max(split, round(blocks * min(1, 0.05 / pixel_scale))), split, pieces))

        stages: dict[str, Any] = {name: tuple(map(thinned, getattr(self, name))) for name in _STAGES}
        return replace(self, multipoles=multipoles, **stages)

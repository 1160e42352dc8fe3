"""Strong-lens physics and data. Names load on first use, so that `simlens --help` never waits for torch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.2.0"
__all__ = [
    "Catalogue",
    "InputError",
    "Lens",
    "LensLight",
    "MassFunction",
    "MockGenerator",
    "Observation",
    "Renderer",
    "Scene",
    "Source",
    "Subhaloes",
    "distances",
    "gallery",
    "load_instrument",
    "load_library",
]
_MODULES = (
    "runtime.errors",
    "lensing.scene",
    "dark_matter.mass_function",
    "mocks.generator",
    "mocks.catalogue",
    "observing.figures",
    "observing.instrument",
)

if TYPE_CHECKING:
    from simlens.dark_matter.mass_function import MassFunction
    from simlens.lensing.cosmology import distances
    from simlens.lensing.scene import Lens, LensLight, Scene, Source, Subhaloes
    from simlens.mocks.catalogue import Catalogue
    from simlens.mocks.generator import MockGenerator
    from simlens.observing.figures import gallery
    from simlens.observing.instrument import load_instrument
    from simlens.observing.observation import Observation
    from simlens.observing.render import Renderer
    from simlens.runtime.errors import InputError
    from simlens.sources.build import load_library


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'simlens' has no attribute {name!r}")
    modules = (import_module(f"simlens.{module}") for module in _MODULES)
    return next(getattr(module, name) for module in modules if hasattr(module, name))

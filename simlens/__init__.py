"""Measure dark matter with strong gravitational lenses.

`import simlens as sl` gives all that you need. Each stage takes objects and returns a result:

    mocks = sl.MockGenerator(log_m_hm=9)(8)
    verdicts = sl.find_subhaloes(mocks)
    maps = sl.map_sensitivity(mocks)
    trials = sl.run_trials(mocks, maps)
    sl.infer_half_mode_mass(verdicts, trials).plot()

Names load on first use, so that `simlens --help` never waits for torch. `__init__.pyi` lists them.
"""

import ast
from importlib import import_module
from pathlib import Path
from typing import Any

__version__ = "0.2.0"
_MODULES = {
    alias.name: str(statement.module)
    for statement in ast.parse(Path(__file__).with_suffix(".pyi").read_bytes()).body
    if isinstance(statement, ast.ImportFrom)
    for alias in statement.names
}
__all__ = sorted(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'simlens' has no attribute {name!r}")
    return getattr(import_module(_MODULES[name]), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]

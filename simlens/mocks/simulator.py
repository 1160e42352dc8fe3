"""Mocks whose dark matter differs in every row, for simulation-based inference."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import fields, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from simlens.dark_matter.model import Parameters
from simlens.mocks.generator import MockGenerator
from simlens.mocks.result import Mocks
from simlens.observing.observation import Observation
from simlens.runtime.errors import InputError

PARAMETERS = tuple(column.name for column in fields(Parameters))
_LIMITS = {"log_m_hm": (-math.inf, 15), "f_sub": (0, 1), "field_amplitude": (0, 10), "collapsed_fraction": (0, 1)}


class Simulator:
    """Maps a batch of dark-matter parameters to observations: `Simulator(["log_m_hm", "f_sub"])(theta)`.

    `parameters` names the columns of `theta`, from `log_m_hm` (−inf is cold), `f_sub`, `field_amplitude` and
    `collapsed_fraction`. By default they are all that the model has, in that order. Keywords are those of
    `MockGenerator`, and fix everything else. `split` is "train" by default, so that test galaxies never enter training.

    Every row is a new lens, and every call goes on where the last one stopped. So a new `Simulator` with the same
    `seed` repeats the same sequence.
    """

    def __init__(self, parameters: Sequence[str] | None = None, **keys: Any) -> None:
        if keys.get("subhaloes", "population") != "population":
            raise InputError("A Simulator draws whole populations: leave subhaloes= out.")
        keys.setdefault("split", "train")
        self.generator = MockGenerator(**keys)
        self.dark_matter = model = self.generator.dark_matter
        known = PARAMETERS[: {"paper": 2, "standard": 3, "sidm": 4}[model.name]]
        self.parameters = (
            known if parameters is None else (parameters,) if isinstance(parameters, str) else (*parameters,)
        )
        if not self.parameters or len(set(self.parameters) & set(known)) < len(self.parameters):
            raise InputError(
                f"The parameters of dark_matter={model.name} are {', '.join(known)}: name some of them, once each."
                + " collapsed_fraction needs dark_matter=sidm." * (model.name != "sidm")
            )
        self._next = 0

    def __call__(self, theta: ArrayLike | Tensor, indices: Iterable[int] | None = None) -> Observation:
        """One observation for each row of `theta`, [B, parameters]. Its `image` is [B, H, W] in e⁻/s.

        `indices` chooses the lenses: the same index gives the same lens, source and noise under any parameters.
        """
        return self.mocks(theta, indices).observation

    def mocks(self, theta: ArrayLike | Tensor, indices: Iterable[int] | None = None) -> Mocks:
        """The same, with the truth behind each image. Their settings state the fixed keys, and not `theta`."""
        table = np.atleast_2d(torch.as_tensor(theta, dtype=torch.float64).detach().cpu().numpy())
        if table.ndim != 2 or table.shape[1] != len(self.parameters):
            raise InputError(f"theta needs a column for each of {', '.join(self.parameters)}, not shape {table.shape}.")
        for name, column in zip(self.parameters, table.T, strict=True):
            low, high = _LIMITS[name]
            if not ((column >= low) & (column <= high)).all():
                raise InputError(f"{name} must lie between {low:g} and {high:g}.")
        rows = range(self._next, self._next + len(table)) if indices is None else list(indices)
        if len(rows) != len(table):
            raise InputError(f"There are {len(rows)} indices for {len(table)} rows of parameters.")
        amounts = replace(self.dark_matter.parameters(len(table)), **dict(zip(self.parameters, table.T, strict=True)))
        mocks = self.generator(rows, amounts)
        self._next += len(table) * (indices is None)
        return mocks

"""The one object that says which haloes exist."""

import json
from dataclasses import dataclass, field, fields, replace
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import Field

from simlens.dark_matter.mass_function import MassFunction
from simlens.dark_matter.subhaloes import HaloSettings
from simlens.runtime.errors import InputError
from simlens.runtime.settings import LogMass, fields_of, parse, plain, settings

ModelName = Literal["standard", "paper", "sidm"]
Share = Annotated[float, Field(ge=0, le=1)]
FieldAmplitude = Annotated[float, Field(ge=0, le=10)]
LogCutoff = Annotated[float, Field(ge=0, le=11)]
_ON_THE_SKY = {"scatter": 0.15, "warm_concentrations": True, "light": True}
_HALOES: dict[str, dict[str, Any]] = {
    "standard": _ON_THE_SKY,
    "sidm": _ON_THE_SKY,
    "paper": {"scatter": 0.0, "warm_concentrations": False, "light": False},
}
_AMOUNTS = {
    "standard": {"field_amplitude": 1.0, "collapsed_fraction": 0.0},
    "sidm": {"field_amplitude": 1.0, "collapsed_fraction": 0.2},
    "paper": {"field_amplitude": 0.0, "collapsed_fraction": 0.0},
}


@settings
class DarkMatter:
    """Which haloes exist, and what they are like: `DarkMatter("sidm", collapsed_fraction=0.3)`.

    `standard` has subhaloes and field haloes, with scatter in concentration and with galaxies in the heavy ones.
    `sidm` is that with cores, and with some haloes collapsed. `paper` is O'Riordan's: dark subhaloes alone, without
    scatter. A value left at None is filled in with the model's own.
    """

    name: ModelName = field(default="standard", kw_only=False)
    f_sub: Share = 0.01
    """The fraction of the lens's mass within 2θ_E that is in subhaloes, if dark matter is cold."""
    log_m_hm: LogMass | None = None
    """log10 of the half-mode mass in M☉; None is cold dark matter."""
    log_m_cutoff: LogCutoff | None = None
    """Haloes lighter than this, in log10 M☉, are left out."""
    field_amplitude: FieldAmplitude | None = None
    """A factor on the Sheth–Tormen number of field haloes."""
    collapsed_fraction: Share | None = None
    """Of all haloes, under `sidm`. It is 0.2 by default."""
    haloes: HaloSettings = field(default_factory=HaloSettings)

    def __post_init__(self) -> None:
        own = {key: value for key, value in _HALOES[self.name].items() if getattr(self.haloes, key) is None}
        own |= {"profile": "cored"} if self.name == "sidm" and self.haloes.profile == "nfw" else {}
        filled = {key: value for key, value in _AMOUNTS[self.name].items() if getattr(self, key) is None}
        for key, value in (filled | {"haloes": replace(self.haloes, **own)}).items():
            object.__setattr__(self, key, value)
        if self.collapsed_fraction and self.name != "sidm":
            raise ValueError("collapsed_fraction needs dark_matter=sidm")
        if not self.has_planes and (self.field_amplitude or self.haloes.light):
            raise ValueError("dark_matter=paper has no field haloes and no galaxies in haloes: use standard")

    @property
    def has_planes(self) -> bool:
        """Whether haloes lie along the line of sight too."""
        return self.name != "paper"

    @property
    def mass_function(self) -> MassFunction:
        """Of its subhaloes."""
        return MassFunction(self.f_sub, self.log_m_hm, self.log_m_cutoff, self.haloes.mass_function)

    def mass_function_at(self, f_sub: float, log_m_hm: float) -> MassFunction:
        """With other amounts, as `Parameters` give them."""
        return replace(self.mass_function, f_sub=f_sub, log_m_hm=log_m_hm if log_m_hm > -np.inf else None)

    def changed(self, name: ModelName | None = None, haloes: HaloSettings | None = None, **keys: Any) -> Self:
        """With each value that is given, and with those of `haloes` that are not the defaults.

        Under another `name`, what was only the old model's own becomes the new model's.
        """
        values, shapes = fields_of(self, DarkMatter), fields_of(self.haloes, HaloSettings)
        usual = fields_of(HaloSettings(), HaloSettings)
        if name not in (None, self.name):
            own = fields_of(DarkMatter(name=self.name).haloes, HaloSettings)
            shapes = {key: usual[key] if value == own[key] else value for key, value in shapes.items()}
            values |= {"name": name, "field_amplitude": None, "collapsed_fraction": None}
        shapes |= {key: value for key, value in fields_of(haloes, HaloSettings).items() if value != usual[key]}
        given = {key: value for key, value in keys.items() if value is not None}
        return parse(type(self), values | given | {"haloes": HaloSettings(**shapes)})

    def as_keys(self) -> dict[str, Any]:
        """As the keys of a command."""
        return {"dark_matter" if key == "name" else key: value for key, value in fields_of(self, DarkMatter).items()}

    @property
    def label(self) -> str:
        """What results record: the name, and whatever differs from that model but for the amounts that are inferred.

        Results with different labels are never joined.
        """
        ours, usual = (plain(one) for one in (self, DarkMatter(name=self.name)))
        usual["collapsed_fraction"] = 0  # So that it is always stated for `sidm`.
        changes = [(key, ours[key]) for key in _AMOUNTS[self.name] if ours[key] != usual[key]]
        changes += [(key, value) for key, value in ours["haloes"].items() if value != usual["haloes"][key]]
        # A mass function is recorded, and checked, by itself: maps hold for any.
        words = (f"{key}={_word(value)}" for key, value in changes if key not in ("mass_function", "compensate"))
        return " ".join([self.name, *words])

    def parameters(self, count: int) -> "Parameters":
        """The same for each of `count` lenses."""
        log_m_hm = -np.inf if self.log_m_hm is None else self.log_m_hm
        amounts = log_m_hm, self.f_sub, self.field_amplitude, self.collapsed_fraction
        return Parameters(*(np.full(count, value) for value in amounts))


def _word(value: Any) -> str:
    return value["fingerprint"] if isinstance(value, dict) else json.dumps(value, separators=(",", ":")).strip('"')


def check_same_model(labels: Any, what: str) -> None:
    """Refuse `what` unless all `labels` that are stated agree."""
    if len(found := sorted(set(filter(None, labels)))) > 1:
        raise InputError(
            f"{what} are of different dark-matter models ({' and '.join(found)}). Make them with the same dark_matter=."
        )


@dataclass(frozen=True)
class Parameters:
    """The amounts that may differ from lens to lens, each [B]."""

    log_m_hm: np.ndarray
    """−inf is cold dark matter."""
    f_sub: np.ndarray
    field_amplitude: np.ndarray
    collapsed_fraction: np.ndarray

    def __getitem__(self, rows: Any) -> Self:
        return type(self)(*(getattr(self, column.name)[rows] for column in fields(self)))

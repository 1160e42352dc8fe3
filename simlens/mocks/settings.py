"""What decides a sequence of mocks."""

import json
from dataclasses import astuple, field, replace
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import torch
from pydantic import Field, model_validator
from pydantic_core import ArgsKwargs

from simlens.dark_matter.model import DarkMatter, FieldAmplitude, LogCutoff, ModelName, Share
from simlens.dark_matter.subhaloes import HaloSettings, TrainingHaloes
from simlens.mocks.conditions import under_conditions
from simlens.mocks.populations import Population
from simlens.mocks.troubles import Troubles
from simlens.observing.instrument import Instrument, Side, load_instrument
from simlens.observing.render import Renderer, Systematics
from simlens.runtime.seeds import Seed
from simlens.runtime.settings import LogMass, PathText, fields_of, parse, settings
from simlens.sources.library import Split


@settings
class SkySettings:
    """Which lenses there are, what their haloes are like, and how they are observed."""

    seed: Seed = 0
    instrument: Instrument | PathText = "hst_acs"
    """A preset's name, a YAML file or an `Instrument`."""
    reference_instrument: Instrument | PathText | None = None
    """The instrument in which sources have their drawn S/N. They keep that AB magnitude in `instrument`, so a longer
    exposure sees the same sources deeper. None is `instrument` itself."""
    size: Side | tuple[Side, Side] | None = None
    """Overrides the instrument's image size."""
    sources: PathText | None = None
    """A source library; None is the built-in one."""
    cosmology: PathText = "Planck15"
    """The name of an astropy cosmology, or an ECSV file that astropy wrote."""
    population: Population = field(default_factory=Population)
    multipoles: Annotated[float, Field(ge=0, le=0.1)] = 0.0
    """The largest amplitude of each of orders 1, 3 and 4: the paper's levels are 0, 0.01 and 0.03."""
    multipole_shape: Literal["circular", "elliptical"] = "circular"
    lens_light: Literal["subtracted", "present", "none"] = "subtracted"
    """Of a `subtracted` lens galaxy, only the noise stays."""
    dark_matter: ModelName | None = None
    """`standard`, `paper` or `sidm`: see `DarkMatter`, which may be given instead. None is `standard`, unless a
    catalogue decides it."""
    field_amplitude: FieldAmplitude | None = None
    """A factor on the number of field haloes. None is the model's."""
    collapsed_fraction: Share | None = None
    """Of the haloes of `sidm`. None is 0.2."""
    haloes: HaloSettings = field(default_factory=HaloSettings)
    systematics: Systematics = field(default_factory=Systematics)

    @model_validator(mode="before")
    @classmethod
    def _unpacked(cls, values: Any) -> Any:
        """A `DarkMatter` stands for the keys that it holds."""
        keys = values.kwargs if isinstance(values, ArgsKwargs) else None
        if not keys or not isinstance(model := keys.get("dark_matter"), DarkMatter):
            return values
        known = {key: value for key, value in model.as_keys().items() if key in cls.__dataclass_fields__}
        return ArgsKwargs((), known | keys | {"dark_matter": model.name})

    def halo_model(self) -> DarkMatter:
        """What these keys say of dark matter, as one object."""
        return parse(DarkMatter, fields_of(self, DarkMatter) | {"name": self.dark_matter or "standard"})

    def camera(self) -> Instrument:
        """The instrument, loaded and at the chosen size."""
        return self._loaded(self.instrument)

    def reference_camera(self) -> Instrument | None:
        """The reference instrument, loaded and at the chosen size, or None if it is no other than the instrument."""
        if self.reference_instrument is None:
            return None
        reference = self._loaded(self.reference_instrument)
        return None if describe_instrument(reference) == describe_instrument(self.camera()) else reference

    def renderer(self, device: str | torch.device | None = None, exact: bool = False) -> Renderer:
        """One that observes this sky."""
        keep = self.lens_light == "present"
        return Renderer(self.camera(), device, exact=exact, keep_lens_light=keep, systematics=self.systematics)

    def written_out(self) -> Self:
        """The same settings with the dark matter and both instruments spelled out, so that they rest on no file."""

        def spelled(camera: Instrument) -> Instrument:
            kernels = {"psf": camera.kernel, "ray_psf": camera.ray_kernel}
            return replace(camera, **{k: tuple(map(tuple, v.tolist())) for k, v in kernels.items() if v is not None})  # type: ignore[arg-type]

        model, reference = self.halo_model().as_keys(), self.reference_camera()
        keys = {key: value for key, value in model.items() if hasattr(self, key)}
        return replace(
            self, instrument=spelled(self.camera()), reference_instrument=reference and spelled(reference), **keys
        )

    def input_files(self) -> list[Path]:
        """The files whose contents decide the mocks."""
        instruments = [one for one in (self.instrument, self.reference_instrument) if one is not None]
        names = *instruments, *(self._loaded(one).psf for one in instruments), self.sources, self.cosmology
        return [Path(name) for name in names if isinstance(name, str) and Path(name).is_file()]

    def _loaded(self, instrument: Instrument | str) -> Instrument:
        instrument = load_instrument(instrument) if isinstance(instrument, str) else instrument
        return instrument if self.size in (None, instrument.size) else replace(instrument, size=self.size)


@settings
class MockSettings(SkySettings):
    """A sky, and which subhaloes and troubles to put in it.

    One further keyword, `conditions="real"`, stands for the keys that give mocks the troubles of real lenses.
    """

    split: Split = "test"
    """Splits share no galaxy and no random number."""
    subhaloes: Literal["none", "training", "population"] = "population"
    """A whole `population` of the dark-matter model, with any field haloes, or a few heavy ones for `training`."""
    f_sub: Share = 0.01
    """The fraction of the lens's mass within 2θ_E that is in subhaloes, if dark matter is cold."""
    log_m_hm: LogMass | None = None
    """log10 of the half-mode mass in M☉; None is cold dark matter."""
    log_m_cutoff: LogCutoff | None = None
    """Haloes lighter than this, in log10 M☉, are left out."""
    training: TrainingHaloes = field(default_factory=TrainingHaloes)
    exact: bool = False
    """Sum every subhalo directly in float64, which is much slower."""
    troubles: Troubles = field(default_factory=Troubles)

    @model_validator(mode="before")
    @classmethod
    def _under_conditions(cls, values: Any) -> Any:
        is_named = isinstance(values, ArgsKwargs) and values.kwargs and "conditions" in values.kwargs
        return ArgsKwargs((), under_conditions(values.kwargs)) if is_named else values

    def renderer(self, device: str | torch.device | None = None, exact: bool = False) -> Renderer:
        """One that observes this sky, and knows whether its scenes have troubles."""
        renderer = super().renderer(device, exact)
        renderer.troubled = bool(self.troubles.changed())
        return renderer


def describe_instrument(instrument: Instrument) -> str:
    """A text that is the same for equal instruments, however their PSFs were given or stored."""
    kernel = instrument.kernel.double()
    offset = torch.arange(len(kernel)) - len(kernel) // 2
    width = float((kernel * (offset**2 + offset[:, None] ** 2)).sum().abs().sqrt())
    noise = instrument.exposure, instrument.zero_point, instrument.sky, instrument.read_noise, instrument.wavelength
    return json.dumps([astuple(instrument.grid), noise, round(width, 2), (1e3 * kernel).round().long().tolist()])

"""The lenses that maps and trials are made for, with the means to observe them again and again."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch
from torch import Tensor

from detector.choice import ImageKind
from detector.detections import OK, Detections, Detector
from detector.selection import judge_simulated
from simlens.dark_matter.halo_list import HaloList
from simlens.dark_matter.mass_function import MassFunction
from simlens.dark_matter.model import DarkMatter
from simlens.dark_matter.population import draw_haloes
from simlens.dark_matter.sightlines import Sightlines
from simlens.dark_matter.subhaloes import HaloSettings, Host, assemble, draw_population, radii
from simlens.lens_table.nominal_wcs import nominal_wcs
from simlens.lensing.cosmology import Distances
from simlens.lensing.scene import Scene
from simlens.mocks.catalogue import Catalogue
from simlens.mocks.generator import MockGenerator
from simlens.mocks.populations import galaxy_rate
from simlens.mocks.result import Mocks
from simlens.mocks.settings import SkySettings
from simlens.observing.observation import Observation
from simlens.observing.render import Renderer
from simlens.runtime.errors import InputError
from simlens.runtime.seeds import Stream
from simlens.runtime.settings import fields_of

if TYPE_CHECKING:
    from astropy.wcs import WCS

MOST_LENSES = 10_000
_BATCH, _TRIED = 256, 8


@dataclass(frozen=True)
class SampleLens:
    """One image of a sample: how it is known, and what it is observed with."""

    name: str
    identity: str
    host: Host
    renderer: Renderer
    band: str = ""


def noise_seeds(random: np.random.Generator, count: int) -> np.ndarray:
    """For `LensSample.judge`."""
    return random.integers(2**63, size=(count, 1))


@dataclass(frozen=True)
class LensSample:
    """Smooth mock lenses with fixed sources, each observed with new noise every time."""

    lenses: list[SampleLens]
    scene: Scene
    dark_matter: DarkMatter
    cosmology: str
    distances: Callable[[], Distances]
    """Asked for only if there are field haloes, since a catalogue may not hold its cosmology."""
    seed: int
    left_out: dict[str, str] = field(default_factory=dict)
    """Why each other lens that was given is not among them."""

    @classmethod
    def of(cls, batches: Iterable[Mocks], device: str | None = None, **changes: Any) -> Self:
        """The lenses of these mocks, without their haloes. `changes` may give another `dark_matter` or `seed`."""
        lenses, scenes = list[SampleLens](), []
        for mocks in batches:
            renderer = lenses[0].renderer if lenses else mocks.renderer(device)
            labels = zip(mocks.names, mocks.identities, Host.all_of(mocks.scene, mocks.hubble_constant), strict=True)
            lenses += [SampleLens(*one, renderer) for one in labels]
            scenes.append(mocks.scene.with_subhaloes(None))
        return replace(
            cls(
                lenses,
                Scene.join(scenes),
                mocks.dark_matter,
                mocks.cosmology,
                mocks.origin.distances,
                mocks.config.seed,
            ),
            **changes,
        )

    @classmethod
    def drawn(cls, sky: SkySettings, lenses: int, device: str | None = None) -> Self:
        """The lenses that `simlens mock` draws with the same keys, from the test galaxies."""
        generator, rows = MockGenerator(device=device, subhaloes="none", **fields_of(sky, SkySettings)), range(lenses)
        return cls.of((generator(rows[start : start + _BATCH]) for start in rows[::_BATCH]), device)

    @classmethod
    def stored(cls, catalogue: Catalogue, lenses: int | None, device: str | None = None, **changes: Any) -> Self:
        """The first `lenses` of a catalogue, or all."""
        rows = range(lenses or len(catalogue))
        if len(rows) > (most := min(len(catalogue), MOST_LENSES)):
            raise InputError(f"{catalogue.path} holds {len(catalogue):,} lenses: set lenses= to at most {most:,}.")
        return cls.of((catalogue.mocks(rows[start : start + _BATCH]) for start in rows[::_BATCH]), device, **changes)

    def __len__(self) -> int:
        return len(self.lenses)

    @property
    def haloes(self) -> HaloSettings:
        return self.dark_matter.haloes

    @cached_property
    def sightlines(self) -> Sightlines:
        rate, noise = np.array([(self.galaxy_rate(lens), self.flux_noise(lens)) for lens in range(len(self))]).T
        return Sightlines.of(self.scene, self.distances(), self.dark_matter, rate, noise)

    def galaxy_rate(self, lens: int) -> float:
        """The flux of a galaxy of AB magnitude 0 at one micron, in the image's units."""
        return galaxy_rate(self.lenses[lens].renderer.instrument)

    def flux_noise(self, lens: int) -> float:
        """The error of a faint star's flux, in the image's units."""
        return self.lenses[lens].renderer.instrument.point_source_noise

    @property
    def names(self) -> list[str]:
        return [one.name for one in self.lenses]

    @property
    def device(self) -> torch.device:
        return self.lenses[0].renderer.device

    @property
    def kind(self) -> ImageKind:
        """What decides the default detector."""
        multipoles = float(self.scene.lens.multipole_amplitude.max())
        return ImageKind(self.pixel_scale(0), multipoles, self.lenses[0].renderer.ideal)

    @property
    def conditions(self) -> str:
        """What maps record of how their images came about."""
        return "ideal mocks" if self.lenses[0].renderer.ideal else "mocks with systematics"

    def host(self, lens: int) -> Host:
        return self.lenses[lens].host

    def select(self, lenses: Sequence[int]) -> Self:
        return replace(self, lenses=[self.lenses[i] for i in lenses], scene=self.scene[list(lenses)])

    def ready_for(self, detector: Detector) -> Self:
        """The lenses that `detector` can be tried on. Raises if it does not suit them."""
        if self.kind.multipoles > detector.multipoles:
            raise InputError(
                f"model={detector.name} allows multipoles up to {detector.multipoles:g}, and would take these lenses' "
                "for subhaloes: m2 allows 0.01, m3 0.03, and `simlens train multipoles=…` makes others."
            )
        if detector.takes_injections:
            tried = self.scene[:_TRIED]
            status = self.judge(detector, tried, noise_seeds(np.random.default_rng(self.seed), len(tried))).status
            if OK not in status:
                raise InputError(
                    f"model={detector.name} cannot judge these lenses ({status[0]}): `simlens train` makes others."
                )
        return self

    def limits(self, lens: int, detector: Detector, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """`Detector.limits`, from one image of the lens without subhaloes."""
        return detector.limits(self.observe(self.scene[lens], [self.key(Stream.MAP, lens)]), self.haloes, x, y)

    def stars(self, lens: int) -> tuple[float, float]:
        """The lens galaxy's stellar mass in M☉ and effective radius in kpc, or NaN. All of a mock's mass is dark."""
        return 0.0, 1.0

    def wcs(self, lens: int) -> "WCS":
        """Of the image, with pixel (0, 0) at its middle."""
        return nominal_wcs((1, 1), self.pixel_scale(lens))

    def key(self, stream: Stream, *indices: int) -> tuple[int, ...]:
        """A seed that no mock of any split shares."""
        return self.seed, 3, stream, *indices

    def pixel_scale(self, lens: int) -> float:
        return self.lenses[lens].renderer.grid.pixel_scale

    def camera(self, scene: Scene) -> Tensor:
        """[B]: images can share a batch where this is the same."""
        return torch.zeros(len(scene))

    def observe(self, scene: Scene, seeds: Sequence[Sequence[int]]) -> Observation:
        """Noisy images of scenes that share a `camera`."""
        return self.lenses[0].renderer.observe(scene, seeds)

    def populated(self, lenses: Sequence[int], rows: Sequence[Any], mass_function: MassFunction | None = None) -> Scene:
        """Each of `lenses` with its own haloes, which are a population if `mass_function` is given.

        A row is a `HaloList`, or a [4, n] array of subhaloes.
        """
        scene = self.scene[list(lenses)]
        if not isinstance(rows[0], HaloList):
            return scene.with_subhaloes(assemble(rows, [self.host(i) for i in lenses], self.haloes, mass_function))
        haloes = replace(HaloList.join(rows), image=np.arange(len(rows)).repeat([len(row.mass) for row in rows]))
        model = self.under(mass_function or MassFunction())  # Lone haloes are cold.
        amounts = model.parameters(len(rows))
        return haloes.placed(scene, self.sightlines[list(lenses)], model, amounts, mass_function is not None)

    def under(self, mass_function: MassFunction) -> DarkMatter:
        """The sample's model, with the amounts of `mass_function`."""
        return replace(self.dark_matter, **fields_of(mass_function, DarkMatter))

    def population(self, lens: int, mass_function: MassFunction, random: np.random.Generator) -> Any:
        """A whole one, as a row for `populated`."""
        if not self.dark_matter.has_planes:
            return draw_population(random, self.host(lens), self.haloes, mass_function)
        model = self.under(mass_function)
        return draw_haloes([random], self.sightlines[[lens]], model, model.parameters(1))

    def one_halo_each(
        self, lens: int, log_mass: np.ndarray, x: np.ndarray, y: np.ndarray, random: np.random.Generator
    ) -> Scene:
        """Copies of `lens`, each with one of these subhaloes."""
        haloes = np.stack([10**log_mass, radii(10**log_mass, self.host(lens), self.haloes, random=random), x, y])
        return self.populated([lens] * len(x), list(haloes.T[..., None]))

    def judge(self, detector: Detector, scene: Scene, seeds: np.ndarray, fresh_noise: bool = False) -> Detections:
        """The detector's verdicts on one image of each scene. `fresh_noise` asks that of real lenses too."""
        camera = self.camera(scene).numpy()
        groups = [np.flatnonzero(camera == one) for one in np.unique(camera)]
        parts = [
            self._judge_alike(detector, scene[torch.from_numpy(rows)], seeds[rows], fresh_noise) for rows in groups
        ]
        return Detections.join(parts)[np.concatenate(groups).argsort()]

    def _judge_alike(self, detector: Detector, scene: Scene, seeds: np.ndarray, fresh_noise: bool) -> Detections:
        return judge_simulated(detector, self.observe(scene, seeds.tolist()), scene, self.flux_noise(0))

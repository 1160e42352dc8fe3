"""The mock generator: an endless, reproducible sequence of lenses. Mock i depends only on the seed and i."""

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from simlens.dark_matter import subhaloes as draw
from simlens.dark_matter.model import DarkMatter, Parameters
from simlens.dark_matter.population import populated
from simlens.dark_matter.sightlines import Sightlines
from simlens.lensing.cosmology import distances
from simlens.lensing.halo_field import check_profile
from simlens.lensing.scene import Scene
from simlens.mocks.conditions import under_conditions
from simlens.mocks.populations import UNIFORMS, draw_lenses, galaxy_rate
from simlens.mocks.result import Mocks, Origin
from simlens.mocks.settings import MockSettings
from simlens.mocks.troubles import with_troubles
from simlens.observing.render import Renderer
from simlens.runtime.devices import batch_size
from simlens.runtime.errors import InputError
from simlens.runtime.seeds import Stream, generators
from simlens.runtime.settings import MAX_IMAGE_SIZE, fields_of, parse
from simlens.sources.build import load_library
from simlens.sources.library import SourceLibrary

if TYPE_CHECKING:
    from astropy.cosmology import FLRW

_PIXELS_PER_PIECE = 1364 * 128**2
"""Two of the renderer's chunks on a GPU, for lenses with populations."""


class MockGenerator:
    """Makes mock lenses in memory: `MockGenerator(log_m_hm=8)(100)` gives the first 100 as `Mocks`.

    Keywords are the fields of `MockSettings`, and override those of `config`. `device` is where images are rendered and
    kept, by default the best present. `library` and `astropy_cosmology` give objects in place of the `sources` and
    `cosmology` files. `conditions="real"` gives the mocks the troubles of real lenses.
    """

    def __init__(
        self,
        config: MockSettings | None = None,
        *,
        device: str | torch.device | None = None,
        library: SourceLibrary | None = None,
        astropy_cosmology: "FLRW | None" = None,
        **keys: Any,
    ) -> None:
        given = keys.get("dark_matter")
        keys = given.as_keys() | keys if isinstance(given, DarkMatter) else keys
        self.config = config = parse(MockSettings, fields_of(config, MockSettings) | under_conditions(keys))
        self.dark_matter = model = config.halo_model()
        self.renderer = config.renderer(device, config.exact)
        self.instrument = self.renderer.instrument
        if config.subhaloes != "none" and not config.exact:
            check_profile(model.haloes.shape)
        self.library = library or load_library(config.sources)
        self.distances = distances(astropy_cosmology or config.cosmology)
        self.mass_function = model.mass_function
        self.origin = Origin(
            replace(config, instrument=self.instrument).written_out(),
            self.distances.name,
            self.distances.hubble_constant,
            model.haloes.shape.mass_definition,
            self.library.names,
            self.distances,
        )
        self._population = config.population.resolved()
        self._galaxies = self.library.indices(config.split)
        self._whole = self._uncropped(self.renderer)
        reference = config.reference_camera()
        self._reference = reference and self._uncropped(Renderer(reference, self.renderer.device, exact=config.exact))

    def key(self, stream: Stream, *indices: int) -> tuple[int, ...]:
        """A seed for `numpy.random.default_rng` that no other split, stream or index shares."""
        return self.config.seed, ("train", "validation", "test").index(self.config.split), stream, *indices

    def __call__(self, indices: int | Iterable[int], amounts: Parameters | None = None) -> Mocks:
        """The mocks with these indices, or the first `indices` of them. `amounts` is for `Simulator`."""
        numbers = np.array(list(indices)) if isinstance(indices, Iterable) else np.arange(indices)
        if numbers.dtype.kind not in "iu" or not numbers.size or not 0 <= numbers.min() <= numbers.max() < 2**63:
            raise InputError("Ask for one or more mocks, by whole numbers from 0 up.")
        index = numbers.tolist()
        # While a GPU renders one piece, the host draws the next. Only the fluxes, at the end, are waited for.
        grid = self.renderer.grid
        pixels = batch_size(self.renderer.device, cpu=0, gpu=_PIXELS_PER_PIECE)
        size = math.ceil(pixels / (grid.height * grid.width)) or len(index)
        amounts = amounts or self.dark_matter.parameters(len(index))
        spans = (slice(start, start + size) for start in range(0, len(index), size))
        pieces, factors = zip(*(self._piece(index[span], amounts[span]) for span in spans), strict=True)
        mocks = pieces[0] if len(pieces) == 1 else Mocks.join(pieces)
        return replace(mocks, scene=_brightened(mocks.scene, torch.cat(factors)))

    def draw_lenses(self, index: list[int]) -> tuple[Scene, Tensor]:
        """The mocks' scenes before any trouble or halo, with sources of unit flux, and the S/N that each is to have.

        A subclass may override this to draw from a population of its own.
        """
        uniforms = np.array([random.random(UNIFORMS) for random in generators(self._keys(Stream.LENS, index))])
        return draw_lenses(
            self._population,
            uniforms,
            self.library,
            self._galaxies,
            self.distances,
            self.instrument,
            self.config.multipoles,
        )

    def _piece(self, index: list[int], amounts: Parameters) -> tuple[Mocks, Tensor]:
        """Mocks, and the factors by which their sources are brighter than their scene says."""
        config, (scene, signal_to_noise) = self.config, self.draw_lenses(index)
        scene = self._with_troubles(scene, index)
        scene = replace(
            scene,
            lens=replace(scene.lens, elliptical_multipoles=config.multipole_shape == "elliptical"),
            light=None if config.lens_light == "none" else scene.light,
        )
        scene = self._with_haloes(scene, index, amounts)
        seeds = self._keys(Stream.NOISE, index)
        drawn, smooth = signal_to_noise, scene.with_subhaloes(None)
        if self._reference is None and self._whole is self.renderer:
            observation, factor = self.renderer.observe_at(scene, seeds, drawn)
        else:
            factor = self._flux_factor(smooth, drawn)
            observation = self.renderer.observe(_brightened(scene, factor), seeds)
            if self._reference is not None:
                signal_to_noise = self._whole.signal_to_noise(_brightened(smooth, factor)).to(drawn)
        return Mocks(torch.tensor(index), observation, scene, signal_to_noise, drawn, self.origin), factor

    def _keys(self, stream: Stream, index: list[int], *kind: int) -> list[tuple[int, ...]]:
        common = tuple(map(int, self.key(stream, *kind)))
        return [(*common, i) for i in index]

    def _uncropped(self, renderer: Renderer) -> Renderer:
        """S/N belongs to the whole of the arcs. An image that may crop them has it measured on a wider one."""
        side = math.ceil(2 * self._population.arc_reach / renderer.grid.pixel_scale)
        if min(renderer.grid.height, renderer.grid.width) >= side:
            return renderer
        return Renderer(replace(renderer.instrument, size=min(side, MAX_IMAGE_SIZE)), renderer.device)

    def _flux_factor(self, smooth: Scene, signal_to_noise: Tensor) -> Tensor:
        """Brings sources to the AB magnitudes at which they have `signal_to_noise` in the reference instrument."""
        renderer = self._reference or self._whole
        ours, theirs = self.instrument, renderer.instrument
        if light := smooth.light:
            smooth = replace(smooth, light=replace(light, flux=light.flux * (galaxy_rate(theirs) / galaxy_rate(ours))))
        factor = renderer.observe_at(smooth, None, signal_to_noise)[1].to(smooth.source.flux)
        return factor * 10 ** (0.4 * (ours.zero_point - theirs.zero_point))

    def _with_troubles(self, scene: Scene, index: list[int]) -> Scene:
        def randoms(kind: int) -> list[np.random.Generator]:
            return generators(self._keys(Stream.TROUBLES, index, kind))

        return with_troubles(scene, self.config.troubles, self.instrument, randoms)

    def _with_haloes(self, scene: Scene, index: list[int], amounts: Parameters) -> Scene:
        config, model = self.config, self.dark_matter
        if config.subhaloes == "none":
            return scene
        randoms = generators(self._keys(Stream.SUBHALOES, index))
        hosts, camera = draw.Host.of(scene, self.distances.hubble_constant), self.instrument
        if config.subhaloes == "training":
            subhaloes = draw.draw_training(randoms, hosts, model.haloes, config.training)
            if model.name == "sidm":
                density = self.distances.density_of_universe(scene.geometry.z_lens.numpy())
                subhaloes = draw.some_collapsed(subhaloes, randoms, amounts.collapsed_fraction, density)
            return scene.with_subhaloes(subhaloes)
        if not model.has_planes:
            return populated(scene, randoms, hosts, model, amounts)
        sightlines = Sightlines.of(scene, self.distances, model, galaxy_rate(camera), camera.point_source_noise)
        return populated(scene, randoms, sightlines, model, amounts)


def _brightened(scene: Scene, factor: Tensor) -> Scene:
    return replace(scene, source=replace(scene.source, flux=scene.source.flux * factor.to(scene.source.flux)))

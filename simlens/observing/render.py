"""The one renderer: scenes in, images and observations out."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated

import numpy as np
import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional

from simlens.lensing import multi_plane, ray_tracing
from simlens.lensing.halo_field import HEAVIEST
from simlens.lensing.ray_tracing import Plan
from simlens.lensing.scene import Flaws, Scene
from simlens.observing.cosmic_rays import struck_pixels
from simlens.observing.instrument import Instrument, correlated
from simlens.observing.observation import Observation
from simlens.observing.psf import convolve, distorted
from simlens.observing.signal_to_noise import flux_factor, total_signal_to_noise
from simlens.runtime.devices import batch_size, choose_device, full_precision, map_chunks
from simlens.runtime.errors import InputError
from simlens.runtime.seeds import generators
from simlens.runtime.settings import settings

Rows = slice | list[int]
_NOISE_PER_CORE = 2**18
"""Pixels that one core draws at a time."""


@settings
class Systematics:
    """How real images depart from ideal ones. All are off by default."""

    noise_correlation: Annotated[float, Field(ge=0, le=0.7)] = 0.0
    """Between adjacent pixels. The noise map stays the true per-pixel σ."""
    psf_variation: Annotated[float, Field(ge=0, le=0.3)] = 0.0
    """Each image's PSF differs from the instrument's by up to this fraction in size and ellipticity."""
    psf_error: Annotated[float, Field(ge=0, le=0.3)] = 0.0
    """The same again, but left out of the PSF that the observation states."""
    galaxy_structure: Annotated[float, Field(ge=0, le=0.5)] = 0.0
    """The lens galaxy's profile and shape depart from de Vaucouleurs's law by up to this, in log brightness."""


class Renderer:
    """Turns scenes into images, as `instrument` sees them. The results lie on `device`, by default the best present.

    The lens galaxy's light is subtracted, leaving its noise, unless `keep_lens_light` is set. `systematics` adds the
    flaws of real images to `observe`, drawn anew with each image's noise.

    `exact=True` sums every subhalo directly in float64. That is the reference for the default fast path, and
    its `image` is differentiable in the parameters of lens and subhaloes.
    """

    def __init__(
        self,
        instrument: Instrument,
        device: str | torch.device | None = None,
        *,
        exact: bool = False,
        keep_lens_light: bool = False,
        systematics: Systematics | None = None,
    ) -> None:
        self.instrument, self.grid = instrument, instrument.grid
        self.device = device if isinstance(device, torch.device) else choose_device(device)
        self.exact, self.keep_lens_light = exact, keep_lens_light
        self.systematics = systematics or Systematics()
        self.troubled = False
        """Whether its scenes have troubles of their own. They are rendered regardless: this only informs `ideal`."""
        self.dtype = torch.float64 if exact else torch.float32
        self.psf = instrument.kernel.to(self.device, self.dtype)
        fine = instrument.ray_kernel
        self._blur = self.psf if fine is None else fine.to(self.device, self.dtype)
        """What light is convolved with: the PSF on the pixels or, if they undersample it, on the rays."""

    @property
    def ideal(self) -> bool:
        """Whether its images have an exact PSF, uncorrelated noise, no lens galaxy and no other trouble."""
        return self.systematics == Systematics() and not (self.keep_lens_light or self.troubled)

    @full_precision()
    def image(self, scene: Scene) -> Tensor:
        """[B, H, W] noiseless arcs and haloes' galaxies in e⁻/s, after the PSF: no lens galaxy or neighbour."""

        def render(rows: Rows) -> Tensor:
            return self._expose(scene[rows], self._blur)[0]

        chunks = self._chunks(scene)
        images = torch.cat(list(map(render, chunks)) if self.exact else map_chunks(render, chunks, self.device))
        return _in_order(images, chunks)

    def observe(self, scene: Scene, seeds: int | Sequence[Sequence[int]] | None = 0) -> Observation:
        """Noisy observations. `seeds` is one number, one key per image, or None to add no noise."""
        return self.observe_at(scene, seeds)[0]

    @full_precision()
    def observe_at(
        self, scene: Scene, seeds: int | Sequence[Sequence[int]] | None, signal_to_noise: Tensor | None = None
    ) -> tuple[Observation, Tensor]:
        """`observe`, with each source's flux scaled so that its lens, without subhaloes, has `signal_to_noise` [B].

        It also gives the [B] factors on the fluxes. They stay on the device, which is never waited for.
        """
        keys = [(seeds, i) for i in range(len(scene))] if isinstance(seeds, int) else seeds
        if keys is not None and len(keys) != len(scene):
            raise InputError(f"There are {len(keys)} seeds for {len(scene)} scenes.")
        randoms = None if keys is None else np.array(generators(keys))

        def render(rows: Rows) -> tuple[Observation, Tensor]:
            target = None if signal_to_noise is None else self._upload(signal_to_noise[rows])
            return self._observe(scene[rows], None if randoms is None else randoms[rows].tolist(), target)

        chunks = self._chunks(scene)
        observations, factors = zip(*map_chunks(render, chunks, self.device), strict=True)
        return _in_order(Observation.join(observations), chunks), _in_order(torch.cat(factors), chunks)

    @full_precision()
    def signal_to_noise(self, scene: Scene) -> Tensor:
        """[B] total S/N of the lensed images."""

        def measure(rows: Rows) -> Tensor:
            arcs, galaxy, _ = self._expose(some := scene[rows], self._blur)
            return total_signal_to_noise(arcs, self._variance(arcs + galaxy, some.flaws))

        chunks = self._chunks(scene)
        return _in_order(torch.cat(map_chunks(measure, chunks, self.device)), chunks)

    def _upload(self, values: Tensor) -> Tensor:
        dtype = self.dtype if values.is_floating_point() else values.dtype
        if self.device.type == "cuda" and values.is_cpu and not (values.dtype == dtype and values.is_pinned()):
            # Only a copy from pinned memory is queued, so that the host draws the next chunk while the GPU renders.
            values = torch.empty(values.shape, dtype=dtype, pin_memory=True).copy_(values)
        return values.to(self.device, dtype, non_blocking=self.device.type != "cpu")

    def _chunks(self, scene: Scene) -> list[Rows]:
        rays = self.grid.height * self.grid.width * self.grid.supersampling**2
        if scene.subhaloes is not None and (haloes := scene.subhaloes.x.shape[1]) > HEAVIEST:
            rays = max(3 * rays, 8 * haloes)  # The mesh needs that much more memory.
        if scene.field_haloes is not None:
            rays = max(rays, 3 * self.grid.height * self.grid.width * scene.field_haloes.x.shape[1])
        size = max(1, batch_size(self.device, cpu=2**20, gpu=2**27) // rays)
        spans = [slice(start, start + size) for start in range(0, len(scene), size)]
        if scene.field_haloes is None or self.device.type != "cpu":
            return [*spans]
        # Only the part of a chunk's images that arcs can reach is traced, so lenses of one size go together.
        order = (scene.lens.einstein_radius + 4 * scene.source.half_light_radius).argsort(stable=True).tolist()
        return [order[span] for span in spans]

    def _expose(
        self,
        scene: Scene,
        psf: Tensor,
        target: Tensor | None = None,
        ripples: Tensor | None = None,
        with_neighbours: bool = False,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Noiseless lensed source and lens galaxy, and the factor on the source's flux that meets `target`.

        Neighbours join the first of these, since subtracting the lens galaxy leaves them in.
        """
        on_host, grid = scene.trimmed(), self.grid
        plan, scene = Plan.of(on_host, self.exact), replace(on_host, halo_light=None, neighbours=None).map(self._upload)
        on_rays = self._blur is not self.psf
        if scene.flaws is not None:
            psf = distorted(psf.expand(len(scene), -1, -1), scene.flaws.psf_error)

        def blurred(rays: Tensor) -> Tensor:
            return grid.pixelate(convolve(rays, psf)) if on_rays else convolve(grid.pixelate(rays), psf)

        brightness = ray_tracing.source_brightness(scene.source, grid)
        smooth, perturbed = multi_plane.trace(scene, grid, plan)
        up, across = ((whole - part) // 2 for whole, part in zip(smooth.shape[2:], perturbed.shape[2:], strict=True))

        def arcs_from(rays: Tensor) -> Tensor:
            light = ray_tracing.lensed_light(brightness, scene.source, rays)
            if scene.source.knots is not None:
                light = light + ray_tracing.lensed_knots(scene.source, rays, grid)
            return blurred(functional.pad(light, [across, across, up, up]) if up or across else light)

        arcs = arcs_from(perturbed)

        galaxy = torch.zeros_like(arcs)
        if scene.light is not None:
            cells = grid.of_rays if on_rays else grid
            galaxy = ray_tracing.galaxy_light(scene.light, scene.lens, cells)
            for amplitudes in (ripples, scene.light.ripples):
                if amplitudes is not None:
                    galaxy = galaxy * ray_tracing.galaxy_structure(amplitudes, scene.lens, cells)
            # The galaxy goes on beyond the frame, so its light spills in as well as out.
            margin = psf.shape[-1] // 2 + 1
            padded = functional.pad(galaxy, [margin] * 4, "replicate")
            galaxy = convolve(padded, psf)[:, margin:-margin, margin:-margin]
            galaxy = grid.pixelate(galaxy) if on_rays else galaxy
        factor = torch.ones_like(scene.source.flux)
        if target is not None:
            unperturbed = arcs
            if perturbed is not smooth:
                unperturbed = arcs_from(smooth[..., up : -up or None, across : -across or None])
            if scene.flaws is not None:
                target = target * scene.flaws.depth.rsqrt()
            factor = flux_factor(unperturbed, self.instrument.variance(galaxy), self.instrument.exposure, target)
            arcs = arcs * factor[:, None, None]
        if on_host.halo_light is not None:
            arcs = arcs + blurred(multi_plane.galaxies(on_host, smooth, grid))
        if with_neighbours and on_host.neighbours is not None:
            arcs = arcs + blurred(on_host.neighbours.trimmed().map(self._upload).image(grid.of_rays))
        return arcs, galaxy, factor

    def _observe(
        self, scene: Scene, randoms: Sequence[np.random.Generator] | None, target: Tensor | None
    ) -> tuple[Observation, Tensor]:
        stated_psf, true_psf = self.psf, self._blur
        ripples = None
        if randoms is not None:
            noise, distortions, shapes = self._draw(randoms)
            if structure := self.systematics.galaxy_structure:
                ripples = structure * shapes
            variation, error = self.systematics.psf_variation, self.systematics.psf_error
            if variation:
                stated_psf = true_psf = distorted(self.psf.expand(len(scene), -1, -1), variation * distortions[:, 0])
                if self._blur is not self.psf:
                    true_psf = distorted(self._blur.expand(len(scene), -1, -1), variation * distortions[:, 0])
            if error:
                true_psf = distorted(true_psf.expand(len(scene), -1, -1), error * distortions[:, 1])
        arcs, galaxy, factor = self._expose(scene, true_psf, target, ripples, with_neighbours=True)
        counts, flaws = arcs + galaxy, scene.flaws
        if flaws is not None:
            counts = counts + self._stray_light(flaws)
        if randoms is not None:
            if flaws is not None:
                noise = noise * self._upload(flaws.noise_scatter)[:, None, None]
            counts = counts.addcmul_(noise, self._variance(counts, flaws).sqrt_())
        geometry = scene.geometry.map(self._upload)
        observation = Observation(
            image=counts if self.keep_lens_light else counts - galaxy,
            # From the noisy counts, as for real data: the true variance would give the noiseless image away.
            noise=self._variance(counts, flaws).sqrt_(),
            psf=stated_psf.expand(len(scene), -1, -1),
            mask=torch.zeros_like(counts, dtype=torch.bool),
            pixel_scale=torch.full_like(factor, self.instrument.pixel_scale),
            z_lens=geometry.z_lens,
            z_source=geometry.z_source,
            has_lens_light=torch.full_like(factor, self.keep_lens_light and scene.light is not None, dtype=torch.bool),
        )
        return observation, factor

    def _variance(self, light: Tensor, flaws: Flaws | None) -> Tensor:
        variance = self.instrument.variance(light)
        return variance if flaws is None else variance / self._upload(flaws.depth)[:, None, None]

    def _stray_light(self, flaws: Flaws) -> Tensor:
        """[B, H, W] e⁻/s of leftover sky, cosmic rays and hot pixels."""
        level, across, up = self._upload(flaws.sky).mT[..., None, None]
        x, y = replace(self.grid, supersampling=1).axes(level)
        light = level + across * x + up * y[:, None]
        for row, (seed, depth) in enumerate(zip(flaws.cosmic_ray_seed.tolist(), flaws.depth.tolist(), strict=True)):
            if seed:
                electrons = torch.from_numpy(struck_pixels(seed, len(y), len(x)))
                light[row] += self._upload(electrons) / (depth * self.instrument.exposure)
        return light

    def _draw(self, randoms: Sequence[np.random.Generator]) -> tuple[Tensor, Tensor, Tensor]:
        """Unit noise, PSF distortions and galaxy ripples, drawn on the host so that every device gives one mock."""
        correlation = self.systematics.noise_correlation
        height, width = (side + (2 if correlation else 0) for side in (self.grid.height, self.grid.width))
        white = torch.empty(len(randoms), height, width, dtype=torch.float32, pin_memory=self.device.type == "cuda")
        pairs, step = list(zip(randoms, white.numpy(), strict=True)), max(1, _NOISE_PER_CORE // (height * width))

        def fill(start: int) -> None:  # NumPy lets other threads run meanwhile.
            for random, image in pairs[start : start + step]:
                random.standard_normal(None, np.float32, image)

        distortions = np.array([random.random((2, 3)) for random in randoms])
        map_chunks(fill, range(0, len(pairs), step), torch.device("cpu"))
        ripples = np.zeros((len(randoms), 2, len(ray_tracing.RIPPLES)))
        if self.systematics.galaxy_structure:
            ripples[:] = [random.random(ripples.shape[1:]) for random in randoms]
        noise = self._upload(white)
        return (
            correlated(noise, correlation) if correlation else noise,
            self._upload(torch.from_numpy(2 * distortions - 1)),
            self._upload(torch.from_numpy(2 * ripples - 1)),
        )


def _in_order[Joined: (Tensor, Observation)](joined: Joined, chunks: list[Rows]) -> Joined:
    """The results of `chunks`, in the order of their scenes."""
    return joined if isinstance(chunks[0], slice) else joined[np.argsort(np.concatenate(chunks)).tolist()]  # type: ignore[arg-type]

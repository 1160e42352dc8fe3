"""Real lenses as a sample: subhaloes are injected into each one's own fitted model, galaxy, PSF and noise."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from sensitivity.samples.sample import LensSample
from simlens.dark_matter.subhaloes import HaloSettings, Host
from simlens.lensing.cosmology import Distances
from simlens.lensing.scene import Lens, Scene, Source
from simlens.observing.instrument import Instrument, correlated
from simlens.observing.observation import Observation
from simlens.observing.render import Renderer
from simlens.runtime.shards import Arrays

_LENS = "slope", "axis_ratio", "position_angle", "shear_1", "shear_2"


def fitted_scene(fit: Arrays, cosmos: Distances, index: int = 0) -> Scene:
    """The smooth lens and source of an imaging analysis, with `index` as the source's galaxy."""
    (x, y), flux = fit["centre"], fit["source"].sum()
    lens = Lens.of(fit["einstein_radius"], x=x, y=y, **{name: fit[name] for name in _LENS})  # type: ignore[arg-type]
    numbers = torch.tensor([[fit["source_scale"].item(), 0, flux, *fit["source_centre"], 0, 1]], dtype=torch.float64)
    source = Source(torch.tensor(fit["source"] / flux)[None].float(), torch.tensor([index]), *numbers.mT)
    return Scene(lens, source, cosmos.geometry(fit["z_lens"], fit["z_source"]))


def fitted_observation(fit: Arrays) -> Observation:
    """The image of an imaging analysis, with the mask and the noise level that it found."""
    names = "image", "noise", "psf", "pixel_scale", "z_lens", "z_source"
    values = {name: torch.tensor(fit[name], dtype=torch.float32)[None] for name in names}
    return Observation(
        **values, mask=torch.tensor(fit["mask"])[None], has_lens_light=torch.tensor([fit["galaxy"].any()])
    )


@dataclass(frozen=True)
class FittedSample(LensSample):
    """Lenses that gravitational imaging has modelled."""

    fits: list[Arrays]

    @classmethod
    def of(
        cls, fits: dict[str, Arrays], cosmos: Distances, haloes: HaloSettings, seed: int, device: str | None
    ) -> Self:
        scene = Scene.join([fitted_scene(fit, cosmos, i) for i, fit in enumerate(fits.values())])
        renderers = [Renderer(_optics(fit), device) for fit in fits.values()]
        hosts = Host.all_of(scene, cosmos.hubble_constant)
        return cls(list(fits), scene, hosts, renderers, haloes, cosmos.name, seed, list(fits.values()))

    def pixel_scale(self, lens: int) -> float:
        return self.renderers[lens].grid.pixel_scale

    def camera(self, scene: Scene) -> Tensor:
        return scene.source.galaxy

    def observe(self, scene: Scene, seeds: Sequence[Sequence[int]]) -> Observation:
        lens = int(scene.source.galaxy[0])
        fit, renderer = self.fits[lens], self.renderers[lens]
        image, correlation = renderer.image(scene), float(fit["noise_correlation"])
        shape = np.add(image.shape[1:], 2)
        white = image.new_tensor(np.stack([np.random.default_rng(key).standard_normal(shape) for key in seeds]))
        noise = correlated(white, correlation) if correlation > 0.01 else white[:, 1:-1, 1:-1]
        one = fitted_observation(fit).to(image.device)
        return replace(one[[0] * len(scene)], image=image + image.new_tensor(fit["galaxy"]) + one.noise * noise)


def _optics(fit: Arrays) -> Instrument:
    """Only its pixels and PSF are used: the noise is the image's own."""
    size, psf = fit["image"].shape, fit["psf"].tolist()
    return Instrument(
        pixel_scale=float(fit["pixel_scale"]), size=size, psf=psf, exposure=1, zero_point=0, sky=None, read_noise=1
    )

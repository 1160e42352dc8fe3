"""Real lenses as a sample. A subhalo's effect comes from the lens's fitted model, and is added to its observed image.

So the detector meets the residuals that the real galaxy, source and PSF leave, which hide about half of the haloes
that it would find under synthetic noise.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import torch
from astropy.io import fits
from astropy.wcs import WCS
from torch import Tensor

from detector.choice import ImageKind
from detector.detections import OK, Detections, Detector
from detector.imaging.detector import scanned_profile
from detector.imaging.mass import KINDS
from detector.imaging.models import SmoothModel
from detector.imaging.result import ImageAnalysis
from detector.imaging.survey import ImagingResult
from detector.prepare.cutouts import PreparedCutouts, prepare
from detector.selection import LUMINOUS_SATELLITE, judge_simulated
from sensitivity.samples.sample import LensSample, SampleLens
from simlens.dark_matter.model import DarkMatter
from simlens.dark_matter.subhaloes import Host
from simlens.lensing.cosmology import distances
from simlens.lensing.scene import Scene, Subhaloes
from simlens.mocks.populations import galaxy_rate
from simlens.observing.instrument import Instrument, correlated, load_instrument, nearest_preset
from simlens.observing.observation import Observation
from simlens.observing.render import Renderer
from simlens.runtime.errors import InputError
from simlens.runtime.seeds import Stream

_KEPT_SHARES = (1.0, 0.8, 0.6, 0.4, 0.0)
"""Of a lens's residuals, where the detector still fires once the fitted halo is out. Fresh noise makes up the rest."""


class NoUsableLens(InputError):
    """Every lens has a status. `left_out` gives each one's."""

    def __init__(self, left_out: dict[str, str]) -> None:
        name, reason = next(iter(left_out.items()))
        super().__init__(f"No lens can be used ({name}: {reason.rstrip('.')}). `simlens imaging` draws each one.")
        self.left_out = left_out


@dataclass(frozen=True)
class FittedSample(LensSample):
    """Images that gravitational imaging has modelled. A scene's `source.galaxy` says which image it is of."""

    analyses: Sequence[ImageAnalysis] = ()
    backgrounds: dict[int, Tensor] = field(default_factory=dict)
    """Each observed image less its lensed source, and less the effect of any halo that was found in it."""

    @classmethod
    def modelled(
        cls, result: ImagingResult, dark_matter: DarkMatter | None = None, seed: int = 0, device: str | None = None
    ) -> Self:
        """Every image with the status "ok"."""
        cosmos, lenses, scenes = distances(result.cosmology), [], []
        left_out = {one.name: one.status for one in result.images[::-1] if one.status != OK}
        for number, one in enumerate(result.images):
            if one.status == OK and one.smooth is not None:
                observed = one.smooth.observation
                scenes.append(one.lens.scene(cosmos.geometry(observed.z_lens, observed.z_source), number))
                (host,) = Host.all_of(scenes[-1], cosmos.hubble_constant)
                lenses.append(SampleLens(one.name, one.identity, host, Renderer(_optics(observed), device), one.band))
        if not lenses:
            raise NoUsableLens(left_out)
        return cls(
            lenses,
            Scene.join(scenes),
            dark_matter or DarkMatter(),
            cosmos.name,
            lambda: cosmos,
            seed,
            left_out,
            result.images,
        )

    @property
    def kind(self) -> ImageKind:
        return ImageKind(self.pixel_scale(0))

    @property
    def conditions(self) -> str:
        return "observed images"

    def ready_for(self, detector: Detector) -> Self:
        if not detector.takes_injections:
            return self
        kept, scenes, backgrounds, left_out = [], [], {}, dict(self.left_out)
        for lens, one in enumerate(self.lenses):
            scene, analysis = self.scene[lens], self._analysis(lens)
            assert analysis.smooth is not None
            found = detector.judge_prepared(self._prepared(scene))
            # The network would take a luminous satellite's mass for a subhalo.
            satellite = np.isfinite(analysis.smooth.log_satellite_mass)
            if self.haloes.light:
                satellite |= prepare(analysis.smooth.observation).surroundings[0].has_satellite
            status = LUMINOUS_SATELLITE if satellite else str(found.status[0])
            if status != OK:
                left_out[one.name] = status
                continue
            scene, background = self._emptied(lens, detector, bool(found.detected[0]))
            kept.append(one)
            scenes.append(scene)
            backgrounds[int(scene.source.galaxy)] = background
        if not kept:
            raise NoUsableLens(left_out)
        return replace(self, lenses=kept, scene=Scene.join(scenes), backgrounds=backgrounds, left_out=left_out)

    def limits(self, lens: int, detector: Detector, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        analysis = self._analysis(lens)
        if analysis.fingerprint == detector.fingerprint:  # It has done the work already.
            return analysis.limits(scanned_profile(self.haloes), x, y)
        return detector.limits(self._model(self.scene[lens]).observation, self.haloes, x, y)

    def galaxy_rate(self, lens: int) -> float:
        """A table states no zero point, so the image is taken to be as deep as Hubble's or Euclid's preset."""
        preset = load_instrument(nearest_preset(self.lenses[lens].renderer.instrument))
        return galaxy_rate(preset) * self.flux_noise(lens) / preset.point_source_noise

    def flux_noise(self, lens: int) -> float:
        observed = self._model(self.scene[lens]).observation
        return float(observed.noise[~observed.mask].median() / observed.psf.square().sum().sqrt())

    def stars(self, lens: int) -> tuple[float, float]:
        return self._analysis(lens).stellar_mass, self._analysis(lens).r_eff_kpc

    def wcs(self, lens: int) -> WCS:
        if not (analysis := self._analysis(lens)).wcs:
            return super().wcs(lens)
        wcs = WCS(fits.Header.fromstring(analysis.wcs), fix=False)
        wcs.wcs.crpix -= analysis.corner + (analysis.shape[::-1] - 1) / 2
        return wcs

    def camera(self, scene: Scene) -> Tensor:
        return scene.source.galaxy

    def observe(self, scene: Scene, seeds: Sequence[Sequence[int]]) -> Observation:
        """With fresh noise on the fitted galaxy, in place of the observed residuals."""
        return self._prepared(scene, self._synthetic(scene, seeds) + self._arcs(scene)).masked

    def _judge_alike(self, detector: Detector, scene: Scene, seeds: np.ndarray, fresh_noise: bool) -> Detections:
        number = int(scene.source.galaxy[0])
        background = self._synthetic(scene, seeds.tolist()) if fresh_noise else self.backgrounds[number]
        images = self._prepared(scene, background + self._arcs(scene))
        return judge_simulated(detector, images, scene, self.flux_noise(self._lens(scene)))

    def _emptied(self, lens: int, detector: Detector, fires: bool) -> tuple[Scene, Tensor]:
        """The lens's smooth scene, and the background on which that shows the detector no subhalo."""
        analysis, scene = self._analysis(lens), self.scene[lens]
        observed, candidate, as_seen = self._model(scene).observation.image.to(self.device), analysis.candidate, scene
        if candidate is not None and (fires or analysis.detected):
            scene = candidate.host.scene(scene.geometry, int(scene.source.galaxy))
            mass, radius, x, y = candidate.in_host
            as_seen = scene.with_subhaloes(Subhaloes.of(mass, x, y, radius, KINDS[candidate.best.profile].shape))
        background = real = observed - self._arcs(as_seen)
        if fires or analysis.detected:
            galaxy, noisy = (self._synthetic(scene, seeds) for seeds in (None, [self.key(Stream.NOISE, lens)]))
            for kept in _KEPT_SHARES:
                background = galaxy + kept * (real - galaxy) + (1 - kept**2) ** 0.5 * (noisy - galaxy)
                found = detector.judge_prepared(self._prepared(scene, background + self._arcs(scene)))
                if found.status[0] == OK and not found.detected[0]:
                    break
        return scene, background

    def _analysis(self, lens: int) -> ImageAnalysis:
        return self.analyses[int(self.scene.source.galaxy[lens])]

    def _model(self, scene: Scene) -> SmoothModel:
        model = self.analyses[int(scene.source.galaxy[0])].smooth
        assert model is not None
        return model

    def _arcs(self, scene: Scene) -> Tensor:
        return self.lenses[self._lens(scene)].renderer.image(scene)

    def _lens(self, scene: Scene) -> int:
        return int((self.scene.source.galaxy == scene.source.galaxy[0]).nonzero())

    def _prepared(self, scene: Scene, images: Tensor | None = None) -> PreparedCutouts:
        """`images` of one lens, or else its observed one, with that one's noise map, PSF and masks."""
        model, copies = self._model(scene), torch.zeros(len(scene), dtype=torch.long)
        observation = model.observation.to(self.device)[copies]
        observation = observation if images is None else replace(observation, image=images)
        return PreparedCutouts(observation, model.foreign.to(self.device)[copies])

    def _synthetic(self, scene: Scene, seeds: Sequence[Sequence[int]] | None) -> Tensor:
        """Backgrounds in which the fitted pixels hold the fitted galaxy, and fresh noise unless `seeds` is None."""
        model = self._model(scene)
        fitted, correlation = torch.from_numpy(model.galaxy).float()[None], model.noise_correlation
        if seeds is not None:
            shape = np.add(model.galaxy.shape, 2)
            white = fitted.new_tensor(np.stack([np.random.default_rng(key).standard_normal(shape) for key in seeds]))
            noise = correlated(white, correlation) if correlation > 0.01 else white[:, 1:-1, 1:-1]
            fitted = fitted + model.fitted.noise * noise
        whole = replace(model.observation, image=model.observation.image.repeat(len(fitted), 1, 1))
        middle = whole.cropped(max(model.galaxy.shape)).image
        # Masked neighbours stay, as they do in the observed image.
        middle.copy_(torch.where(model.fitted.mask, middle, fitted))
        return whole.image.to(self.device)


def _optics(observed: Observation) -> Instrument:
    """Only its pixels and PSF are used: the noise is the image's own."""
    (height, width), psf = observed.image.shape[1:], tuple(map(tuple, observed.psf[0].tolist()))
    return replace(load_instrument("hst_acs"), pixel_scale=float(observed.pixel_scale), size=(height, width), psf=psf)

"""What a model is valid for, and the status of an image that it is not."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from detector.detections import OK
from detector.neural.staged_fit import StagedFit
from simlens.mocks.settings import SkySettings
from simlens.observing.observation import Observation
from simlens.runtime.constants import constant

_LARGEST_SOURCE = 0.7
"""rms Einstein radii. Any galaxy can be fitted as a source that dwarfs its lens."""
_MOST_UNEXPLAINED = 0.2


@dataclass(frozen=True)
class Validity:
    """The ranges within which a model's false-positive rate holds."""

    pixel_scale: tuple[float, float]
    psf_area: tuple[float, float]
    """1 / Σ psf², in pixels."""
    centre_offset: tuple[float, float]
    """Arcsec from the middle of the image."""
    einstein_radius: tuple[float, float]
    noise_correlation: tuple[float, float]
    signal_to_noise: tuple[float, float]
    size: tuple[int, int] | None
    """The height and width that a network on raw pixels needs."""

    @classmethod
    def trained_on(cls, sky: SkySettings, any_size: bool) -> Self:
        """The training ranges, widened by the errors with which the fit measures them."""
        camera, population = sky.camera(), sky.population.resolved()
        assert population.einstein_radius and population.signal_to_noise
        area = 1 / float(camera.kernel.square().sum())
        return cls(
            pixel_scale=(0.97 * camera.pixel_scale, 1.03 * camera.pixel_scale),
            psf_area=(0.5 * area, 1.7 * area),
            centre_offset=(0.0, 0.6),
            einstein_radius=(0.8 * population.einstein_radius[0], 1.2 * population.einstein_radius[1]),
            noise_correlation=(0.0, sky.systematics.noise_correlation + 0.1),
            signal_to_noise=(0.375 * population.signal_to_noise[0], 1.2 * population.signal_to_noise[1]),
            size=None if any_size else (camera.grid.height, camera.grid.width),
        )

    def status(self, observation: Observation, fits: StagedFit) -> np.ndarray:
        """For each image, "ok" or the first reason why it can have no score."""

        def outside(value: Tensor, limits: tuple[float, float]) -> Tensor:
            return ~((value >= limits[0]) & (value <= limits[1]))

        features, shape, scale = fits.features, observation.image.shape[1:], observation.pixel_scale
        radius, centre = features.estimate.lens.einstein_radius, features.estimate.lens.centre
        room = (constant(tuple(shape[::-1]), centre) / 2 - centre.abs()).amin(1)
        faults = {
            "pixel_scale_not_validated": outside(scale, self.pixel_scale),
            "size_not_validated": scale.new_full(scale.shape, self.size not in (None, shape)).bool(),
            "psf_not_validated": outside(1 / observation.psf.square().sum((1, 2)), self.psf_area),
            "fit_failed": features.failed,
            "noise_too_correlated": outside(fits.noise_correlation, self.noise_correlation),
            "signal_to_noise_too_low": features.signal_to_noise < self.signal_to_noise[0],
            "signal_to_noise_too_high": features.signal_to_noise > self.signal_to_noise[1],
            "off_centre": outside(fits.expected_centre.norm(dim=1) * scale, self.centre_offset),
            "einstein_radius_not_validated": outside(radius * scale, self.einstein_radius),
            "ring_outside_image": room < radius,
            "light_at_centre": _light_at_centre(fits),
            "not_a_lens": (features.source_radius > _LARGEST_SOURCE) | (features.unexplained > _MOST_UNEXPLAINED),
        }
        return np.select(list(torch.stack(list(faults.values())).cpu().numpy()), list(faults), OK)


def _light_at_centre(fits: StagedFit) -> Tensor:
    """An inner image can fill the ring of a true lens, but it is dim beside the arcs, and needs no odd lens.

    The limits lie between unlensed deep-field galaxies and lenses of the `wide` population.
    """
    features, (over_ring, over_arcs) = fits.features, fits.central_light.unbind(1)
    filled = over_ring > (0.065 * features.signal_to_noise).clamp(min=3)
    odd = (features.prior_chi_squared > 20) | (features.estimate.lens.slope < 1.6)
    return filled & ((over_arcs > -5) | (odd & (over_arcs > -0.45 * features.signal_to_noise)))

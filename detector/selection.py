"""Simulated images pass the selection that real ones pass: neighbours are masked, and a satellite excludes a lens.

Heavy haloes hold galaxies. If lenses that show one left the data but stayed in the model, cold dark matter would
look warm.
"""

from dataclasses import replace

import numpy as np
import torch
from numpy.typing import ArrayLike

from detector.detections import Detections, Detector
from detector.prepare.cutouts import PreparedCutouts, prepare
from simlens.dark_matter.galaxies import noticed
from simlens.lensing.scene import Scene
from simlens.observing.observation import Observation

LUMINOUS_SATELLITE = "luminous_satellite"


def judge_simulated(
    detector: Detector, images: Observation | PreparedCutouts, scene: Scene, flux_noise: ArrayLike
) -> Detections:
    """The verdicts on `images` of `scene`, whose faint stars would have the error `flux_noise` in e⁻/s.

    The detector sees nothing of `scene`. That stands in for the observer who names an obvious satellite in the
    table, and spares the search for neighbours in images that hold none.
    """
    lit, satellite = noticed(scene, flux_noise)
    if isinstance(images, Observation):
        if not lit.any():
            return detector(images)
        images = PreparedCutouts(images, torch.zeros_like(images.mask))
    if rows := np.flatnonzero(lit & ~satellite).tolist():
        found, foreign = prepare(images.observation[rows]), images.foreign.clone()
        foreign[rows] |= found.foreign
        images, satellite[rows] = replace(images, foreign=foreign), [one.has_satellite for one in found.surroundings]
    verdicts, dropped = detector.judge_prepared(images), np.flatnonzero(satellite)
    return verdicts.updated(dropped, Detections.refused(LUMINOUS_SATELLITE)[np.zeros_like(dropped)])

"""Stand-ins for a detector, whose right answers are known."""

from dataclasses import dataclass, replace

import numpy as np

from detector.detections import Detections
from sensitivity.excess.experiments import TrialSettings
from sensitivity.excess.trials import Design, Trials
from sensitivity.maps.adaptive import as_map, map_grid
from sensitivity.samples.sample import LensSample
from simlens.mocks.generator import SkySettings


def true_threshold(radius):
    """log mass, at `radius` Einstein radii from the lens."""
    return 9.43 + 2.5 * np.abs(radius - 1)


@dataclass
class Oracle:
    """Finds each halo with a logistic chance `width` dex wide, and fires by itself at `false_rate`."""

    width: float = 1e-6
    false_rate: float = 0.0
    fingerprint: str = "oracle"
    false_positive_rate: float = 0.0
    calls: int = 0


class OracleSample(LensSample):
    def judge(self, detector, scene, random):
        detector.calls += len(scene)
        haloes, lens = scene.subhaloes, scene.lens[:, None]
        radius = ((haloes.x - lens.x).hypot(haloes.y - lens.y) / lens.einstein_radius).numpy()
        margin = np.log10(haloes.mass.numpy() + 1) - true_threshold(radius)
        score = (margin + random.logistic(0, detector.width, margin.shape)).max(1, initial=-9)
        found = (score > 0) | (random.random(len(scene)) < detector.false_rate)
        return Detections(score, found, np.full(len(scene), "ok"), found * 0.0, found * 0.0)


def oracle_sample(lenses):
    return OracleSample.drawn(SkySettings(instrument="euclid_vis"), lenses, "cpu")


def true_map(sample, lens, offset=0.0):
    host = sample.hosts[lens]
    x, y, inside = map_grid(host, 0.1)
    log_mass = true_threshold(np.hypot(x - host.x, y - host.y) / host.einstein_radius) + offset
    log_mass = np.where(inside, np.where(log_mass > 11, np.inf, log_mass), np.nan)
    return as_map(sample, lens, Oracle(), {"calls": 0, "log_mass": log_mass, "error": 0.0})


def run_experiments(sample, maps, oracle, **keys):
    experiments = [
        replace(one, trials=5) if one.kind == "smooth_control" else one for one in TrialSettings(**keys).experiments()
    ]
    return [Trials(one, **Design(one, sample, maps).run(oracle, range(one.trials))) for one in experiments]

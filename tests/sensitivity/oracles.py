"""Stand-ins for a detector and for a lens model, whose right answers are known."""

from dataclasses import dataclass, replace

import numpy as np
import torch

from detector.detections import Detections, Detector
from detector.imaging.models import FittedLens, SmoothModel
from detector.imaging.result import ImageAnalysis
from detector.imaging.scan import Scan
from detector.imaging.verdict import Candidate, FittedHalo
from detector.prepare.cutouts import identity_of
from sensitivity.excess.experiments import TrialSettings
from sensitivity.excess.trials import Design, Trials
from sensitivity.maps.adaptive import MapSearch, measure_maps
from sensitivity.maps.labels import MeasuredMap, labelled, map_grid
from sensitivity.samples.sample import LensSample
from simlens import Renderer, Subhaloes
from simlens.mocks.settings import SkySettings


def true_threshold(radius):
    """log mass, at `radius` Einstein radii from the lens."""
    return 9.43 + 2.5 * np.abs(radius - 1)


@dataclass
class Oracle(Detector):
    """Finds each halo with a logistic chance `width` dex wide, and fires by itself at `false_rate`."""

    width: float = 1e-6
    false_rate: float = 0.0
    fingerprint: str = "oracle"
    false_positive_rate: float = 0.0
    threshold: float = 0.0
    calls: int = 0

    def __call__(self, observation):
        raise AssertionError("OracleSample answers from the truth")


class PredictingOracle(Oracle):
    """Its prediction has the right shape but is a factor of two too hopeful."""

    host = None

    def predict(self, smooth, x, y, mass, scale):
        radius = np.hypot(x - self.host.x, y - self.host.y) / self.host.einstein_radius
        return 14 * (np.pi * self.host.critical_density * mass[:, None] / 10 ** true_threshold(radius)) ** 0.6


class OracleSample(LensSample):
    def judge(self, detector, scene, seeds, fresh_noise=False):
        detector.calls += len(scene)
        random = np.random.default_rng(seeds[:4, 0])
        haloes, lens = scene.subhaloes or Subhaloes.of(np.zeros((len(scene), 1)), 0, 0), scene.lens[:, None]
        radius = ((haloes.x - lens.x).hypot(haloes.y - lens.y) / lens.einstein_radius).numpy()
        margin = np.log10(haloes.mass.numpy() + 1) - true_threshold(radius)
        score = (margin + random.logistic(0, detector.width, margin.shape)).max(1, initial=-9)
        found = (score > 0) | (random.random(len(scene)) < detector.false_rate)
        return Detections(score, found, np.full(len(scene), "ok"), found * 0.0, found * 0.0)


def oracle_sample(lenses):
    return OracleSample.drawn(SkySettings(instrument="euclid_vis", dark_matter="paper"), lenses, "cpu")


def true_map(sample, lens, offset=0.0):
    host = sample.host(lens)
    x, y, inside = map_grid(host, 0.1)
    log_mass = true_threshold(np.hypot(x - host.x, y - host.y) / host.einstein_radius) + offset
    log_mass = np.where(inside, np.where(log_mass > 11, np.inf, log_mass), np.nan)
    return labelled(sample, lens, Oracle(), MeasuredMap(log_mass))


def measured_map(sample, lens, detector, calls):
    return labelled(sample, lens, detector, *measure_maps([MapSearch(sample, lens, detector, calls)], detector))


def run_experiments(sample, maps, oracle, **keys):
    experiments = [
        replace(one, trials=5) if one.kind == "smooth_control" else one for one in TrialSettings(**keys).experiments()
    ]
    return [Trials(one, **Design(one, sample, maps).run(oracle, range(one.trials))) for one in experiments]


def true_analysis(scene, instrument, observation, halo=None, **labels):
    """What a perfect fit would make of `observation`, an image of the smooth `scene` or of that with one NFW `halo`."""
    lens, source, shape = scene.lens, scene.source, observation.image.shape[1:]
    names = "einstein_radius", "slope", "axis_ratio", "position_angle", "shear_1", "shear_2"
    fitted = FittedLens(
        **{name: getattr(lens, name).item() for name in names},
        centre=np.array([lens.x.item(), lens.y.item()]),
        multipole_amplitude=np.zeros(3),
        multipole_angle=np.zeros(3),
        source=(source.stamp[0] * source.flux).numpy(),
        source_centre=np.array([source.x.item(), source.y.item()]),
        source_pixel_scale=source.stamp_scale.item(),
    )
    arcs, none = Renderer(instrument, "cpu").image(scene)[0].numpy(), np.zeros(shape)
    foreign = torch.zeros_like(observation.mask)
    smooth = SmoothModel(
        fitted, observation, foreign, observation, none, arcs, arcs > arcs.max() / 9, np.nan, 0, "", 1, 0
    )
    in_host = np.array(
        [1e8, 1, 0, 0] if halo is None else [getattr(halo, key).item() for key in ("mass", "radius", "x", "y")]
    )
    best = FittedHalo(
        "nfw", 0 if halo is None else 99, np.log10(in_host[0]), 0.05, in_host[2:], in_host[2:] - fitted.centre
    )
    worse = replace(best, profile="pseudo_jaffe", delta_log_evidence=-5, log_mass=best.log_mass - 0.8)
    candidate = Candidate(worse, best, "evidence" if halo is None else "", False, fitted, in_host, False, none, 0, 0)
    expected = np.geomspace(1, 100, 4)[:, None, None] + none
    scans = [Scan(profile, 0 * expected, expected) for profile in ("pseudo_jaffe", "nfw")]
    labels = {"name": "lens", "identity": identity_of(observation)} | labels
    return ImageAnalysis("ok", np.array(shape), smooth, *scans, candidate, **labels)

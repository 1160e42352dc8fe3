"""A user's own detector in every stage."""

import json

import numpy as np
import pytest

import simlens as sl
from sensitivity.commands import excess

SKY = {"instrument": "euclid_vis", "device": "cpu"}


def corner(observation):
    return (observation.image / observation.noise)[:, 0, 0]


class Lopsided:
    """Inherits nothing. It fires when the light's centroid lies off to the right."""

    threshold, false_positive_rate, fingerprint = 0.0, 0.01, "lopsided é"

    def __call__(self, observation):
        profile = observation.image.sum(1).cpu().numpy()
        score = profile @ np.linspace(-1, 1, profile.shape[1]) / profile.sum(1)
        return sl.Detections(score, score > 0.02, np.full(len(score), "ok"), score, score)


def test_a_scoring_function_gets_the_threshold_of_its_false_positive_rate():
    generator = sl.MockGenerator(subhaloes="none", lens_light="none", **SKY)
    detector = sl.ScoreDetector(corner, generator(1000), 0.05)
    assert detector.threshold == pytest.approx(1.645, abs=0.15)
    assert sl.find_subhaloes(generator(range(1000, 2000)), detector).detected.mean() == pytest.approx(0.05, abs=0.025)
    assert sl.ScoreDetector(lambda images: 2 * corner(images), generator(100), 0.05).fingerprint != detector.fingerprint


@pytest.mark.parametrize(
    ("keys", "score", "rate", "cause"),
    [
        ({}, corner, 0.05, "without subhaloes"),
        ({"subhaloes": "none"}, corner, 1e-4, "1/30"),
        ({"subhaloes": "none"}, lambda images: images.image, 0.05, "numbers for 30 images"),
    ],
)
def test_a_threshold_that_cannot_be_measured_is_refused(keys, score, rate, cause):
    with pytest.raises(sl.InputError, match=cause):
        sl.ScoreDetector(score, sl.MockGenerator(**keys, **SKY)(30), rate)


def test_an_object_with_the_four_members_runs_the_whole_chain(tmp_path):
    keys = {"lenses": 2, "calls": 20, "trials": 30, "half_mode_masses": [], "cutoffs": [], "out": tmp_path, **SKY}
    report = sl.run(model=Lopsided(), **keys)
    summary = json.loads(report.with_name("summary.json").read_text())
    assert (summary["detector"]["model"], summary["posterior"]["lenses"]) == ("Lopsided", 2)
    assert {one.header["DETECTOR"] for one in sl.PopulationTrials.load(tmp_path).maps} == {"lopsided é"}
    assert report.read_text().count("src=") == 3, "an excess that so few trials cannot measure gets no figures"
    changed = Lopsided()
    changed.fingerprint = "retrained"
    with pytest.raises(sl.InputError, match="different run"):
        sl.run(model=changed, **keys)


@pytest.mark.parametrize(
    ("keys", "cause"),
    [({"model": corner}, "needs threshold.*ScoreDetector"), ({"model": Lopsided(), "sigma": 5}, "sigma cannot be set")],
)
def test_what_is_no_detector_or_cannot_apply_to_one_is_refused(tmp_path, keys, cause):
    with pytest.raises(sl.InputError, match=cause):
        excess(**keys, **SKY, lenses=1, out=tmp_path)

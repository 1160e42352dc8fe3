"""Haloes are put into the images that were observed, and a lens counts through its most sensitive band."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from astropy.wcs import WCS

import simlens as sl
from sensitivity.samples.fitted import FittedSample
from tests.sensitivity.oracles import true_analysis

SEEDS = np.array([[1], [2]])
HALO = sl.Subhaloes.of(1e10, 0.9, 0.6)


class Matcher(sl.Detector):
    """Scores the rms of an image's departure from `smooth` in the bright pixels, and keeps what it was shown."""

    threshold, false_positive_rate, fingerprint = 1.3, 0.0, "matcher"

    def __init__(self, smooth):
        self.smooth, self.bright = smooth, smooth[0] > smooth.max() / 3

    def __call__(self, observation):
        self.shown = observation = observation.to("cpu")
        score = ((observation.image - self.smooth) / observation.noise)[:, self.bright].square().mean(1).sqrt().numpy()
        return sl.Detections(score, score > self.threshold, np.full(len(score), "ok"), score, score)


@pytest.fixture(scope="module")
def renderer(hst):
    return sl.Renderer(replace(hst, size=(70, 80)), "cpu")


def ready(analysis, detector, device):
    return FittedSample.modelled(sl.ImagingResult([analysis]), device=str(device)).ready_for(detector)


def test_a_halos_effect_is_added_to_the_observed_image_and_controls_get_fresh_noise(scene, renderer, device):
    observed, smooth = renderer.observe(scene), renderer.image(scene)
    detector = Matcher(smooth)
    sample = ready(true_analysis(scene, renderer.instrument, observed), detector, device)
    sample.judge(detector, sample.scene[[0, 0]].with_subhaloes(HALO), SEEDS)
    expected = observed.image + renderer.image(scene.with_subhaloes(HALO)) - smooth
    np.testing.assert_allclose(detector.shown.image, expected.expand(2, -1, -1), atol=1e-4)

    sample.judge(detector, sample.scene[[0, 0]], SEEDS, fresh_noise=True)
    noise = (torch.cat([detector.shown.image, observed.image]) - smooth) / observed.noise
    np.testing.assert_allclose(noise.flatten(1).cov(), np.eye(3), atol=0.06)


def test_a_detected_halo_is_taken_out_first(scene, renderer, device):
    clumpy, detector = scene.with_subhaloes(HALO), Matcher(renderer.image(scene))
    observed = renderer.observe(clumpy)
    sample = ready(true_analysis(scene, renderer.instrument, observed, HALO), detector, device)
    assert detector(observed).detected[0]
    assert not sample.judge(detector, sample.scene, SEEDS[:1]).detected[0]
    np.testing.assert_allclose(
        detector.shown.image, observed.image - renderer.image(clumpy) + detector.smooth, atol=1e-4
    )


def test_a_detection_that_no_fitted_halo_explains_does_not_make_every_halo_detectable(scene, renderer, device):
    observed, detector = renderer.observe(scene.with_subhaloes(HALO)), Matcher(renderer.image(scene))
    sample = ready(true_analysis(scene, renderer.instrument, observed), detector, device)
    assert not sample.judge(detector, sample.scene, SEEDS[:1]).detected[0]


def test_the_most_sensitive_usable_band_counts_whatever_its_place_and_verdict(scene, renderer):
    deep = sl.Renderer(replace(renderer.instrument, exposure=2e4), "cpu").observe(scene, 1)
    shallow = renderer.observe(scene.with_subhaloes(HALO))
    bands = [
        sl.ImageAnalysis("poor_fit", np.zeros(2), name="lens", band="failed"),
        true_analysis(scene, renderer.instrument, shallow, HALO, band="shallow"),
        true_analysis(scene, renderer.instrument, deep, band="deep"),
    ]
    maps = sl.map_sensitivity(sl.ImagingResult(bands), Matcher(renderer.image(scene)), calls=60)
    assert [one.header["BAND"] for one in maps] == ["deep"] and not maps.left_out
    assert maps[0].header["IMAGES"] == "observed images"


def test_a_map_lies_on_the_sky_where_its_image_does(scene, renderer):
    wcs = WCS({"CTYPE1": "GLON-TAN", "CTYPE2": "GLAT-TAN", "CRVAL1": 80, "CRVAL2": 40, "CRPIX1": 7, "CRPIX2": 90})
    wcs.wcs.pc = np.array([[-3, 4], [4, 3]]) / 100 / 3600
    analysis = true_analysis(scene, renderer.instrument, renderer.observe(scene), wcs=wcs.to_header_string())
    detector = sl.ImagingDetector()
    (one,) = sl.map_sensitivity(sl.ImagingResult([replace(analysis, fingerprint=detector.fingerprint)]), detector)
    middle, lens = len(one.log_mass) // 2, (39.5 + 0.02 / 0.05, 34.5 - 0.03 / 0.05)
    place = WCS(one.wcs).pixel_to_world(middle + 20, middle - 5)
    np.testing.assert_allclose(wcs.world_to_pixel(place), np.add(lens, (20, -5)), atol=1e-4)

from dataclasses import replace

import numpy as np
import pytest
import torch

import simlens as sl
from detector.prepare.cutouts import Hints, prepare


@pytest.fixture(scope="module", params=["present", "subtracted"])
def crowded(request, scene, hst):
    """A lens, and the same with a neighbour at pixel (105, 25)."""
    lit = replace(scene, light=sl.LensLight.of(flux=300, half_light_radius=1.2))
    alone = sl.Renderer(hst, "cpu", keep_lens_light=request.param == "present").observe(lit)
    y, x = torch.meshgrid(torch.arange(128) - 25, torch.arange(128) - 105, indexing="ij")
    return sl.Observation.join([alone, replace(alone, image=alone.image + 0.2 * (-(x**2 + y**2) / 8).exp())])


def test_a_neighbour_is_masked_and_the_arcs_are_not(crowded, device):
    prepared = prepare(crowded.to(device))
    assert not prepared.foreign[0].any()
    assert prepared.foreign[1, 22:29, 102:109].all() and prepared.foreign[1].sum() < 400
    np.testing.assert_allclose(prepared.surroundings[1].neighbours, [[41.5, -38.5]], atol=1)
    assert prepared.surroundings[1].einstein_radius == pytest.approx(22, rel=0.1)


def test_both_detectors_mask_a_neighbour_and_the_tables_satellite(crowded, tmp_path):
    shown = []

    class Watcher(sl.Detector):
        threshold, false_positive_rate, fingerprint = 0, 0, "watcher"

        def __call__(self, observation):
            shown.append(observation.mask)
            return sl.Detections(*np.zeros((2, 1)), np.array(["ok"]), *np.zeros((2, 1)))

    table = sl.write_lens_table(tmp_path, crowded[1], ["lens"])
    header, row = table.read_text().splitlines()
    table.write_text(f"{header},satellite_x_pixel,satellite_y_pixel\n{row},30,100\n")
    sl.find_subhaloes(table, Watcher())
    assert shown[0][0, 100, 30] and shown[0][0, 25, 105]
    detector, hints = sl.ImagingDetector(effort="quick", device="cpu"), Hints(satellite=(-33.5, 36.5))
    smooth = detector.analyse(crowded[1], hints=hints, search_subhaloes=False).smooth
    assert shown[0].equal(smooth.observation.mask | smooth.foreign)
    assert smooth.fitted.mask[0, 100, 30] and smooth.fitted.mask[0, 25, 105]

from dataclasses import replace

import numpy as np
import pytest
import torch

import simlens as sl
from detector.prepare.cutouts import prepare
from detector.selection import judge_simulated
from simlens.lensing.field_haloes import HaloLight


class Masked(sl.Detector):
    """Its score is the number of masked pixels."""

    threshold, false_positive_rate, fingerprint = np.inf, 0.0, "masked"

    def __call__(self, observation):
        score = observation.mask.sum((1, 2)).cpu().numpy().astype(float)
        return sl.Detections(score, score < 0, np.full(len(score), "ok"), score, score)


@pytest.mark.parametrize(
    "distance, brightness, status, is_masked",
    [
        (1.0, 200, "luminous_satellite", None),
        (0.45, 40, "luminous_satellite", None),
        (1.9, 200, "ok", True),
        (1.9, 2, "ok", False),
    ],
    ids=["obvious on the ring", "found inside it", "a neighbour", "invisible"],
)
def test_a_mock_with_a_galaxy_is_selected_as_its_cutout_would_be(
    scene, hst, device, distance, brightness, status, is_masked
):
    one, noise = torch.ones(1, 1, dtype=torch.float64), hst.point_source_noise
    scene = replace(
        scene,
        field_haloes=sl.FieldHaloes.of(1e7, 10, 0.1, 0, 0, scene.geometry, sl.distances()),
        halo_light=HaloLight(brightness * noise * one, 0.03 * one, 0 * one, 1.1 * distance * one, one.long()),
    )
    observation = sl.Renderer(hst, device).observe(scene)
    found = judge_simulated(Masked(), observation, scene, noise)
    assert found.status[0] == status
    if status == "ok":
        assert found.score[0] == int(prepare(observation).foreign.sum()) and (found.score[0] > 0) == is_masked
    elif brightness < 50:
        assert prepare(observation).surroundings[0].has_satellite


def test_verdicts_on_mocks_pass_the_selection_and_name_their_model():
    keys = {"population": {"z_lens": (0.1, 0.2)}, "f_sub": 0.3, "log_m_cutoff": 10, "instrument": "euclid_vis"}
    lit, dark = (
        sl.find_subhaloes(sl.MockGenerator(dark_matter=name, **keys)(12), Masked()) for name in ("standard", "paper")
    )
    assert "luminous_satellite" in {one.status for one in lit} and {one.status for one in dark} == {"ok"}
    assert (lit[0].dark_matter, dark[0].dark_matter) == ("standard", "paper")

"""The `detect` command, with the shipped models."""

import json

import numpy as np
import pytest

from detector.detect import detect
from simlens import Catalogue
from simlens.commands import mock
from simlens.lens_table import write_lens_table
from simlens.runtime.tables import read_table


def test_a_catalogue_and_its_fits_cutouts_give_the_same_scores(device, tmp_path):
    catalogue = mock(n=5, subhaloes="training", out=tmp_path / "mock", device=str(device))
    table = write_lens_table(
        tmp_path / "cutouts", Catalogue(catalogue).observation(range(5)), ["=a", "b", "c", "d", "007"]
    )
    header, *rows = table.read_text().splitlines()
    table.write_text("\n".join([header, rows[0].replace("=a", "lost").replace(".fits", "-gone.fits"), *rows]))
    from_catalogue, (lost, *from_table) = (
        read_table(detect(input=path, model="m1", out=tmp_path / path.stem, device=str(device)), ["name", "score"])
        for path in (catalogue, table)
    )
    np.testing.assert_allclose(
        [row.number("score") for row in from_table],
        [row.number("score") for row in from_catalogue],
        atol=0.02,
    )
    assert [row.text("name") for row in from_table] == ["=a", "b", "c", "d", "007"]
    assert "-gone.fits" in lost.text("status")
    assert not lost.boolean("detected")
    conditions = [
        json.loads((tmp_path / name / "summary.json").read_text())["conditions"] for name in ("catalogue", "lenses")
    ]
    assert conditions == ["ideal", "real"]


@pytest.mark.parametrize(
    ("keys", "models"),
    [({}, ["m1", "m2"]), ({"multipoles": 0.02}, ["m3", "m2"]), ({"instrument": "euclid_vis"}, ["euclid_m2"] * 2)],
)
def test_the_default_model_allows_the_multipoles_of_mocks_and_of_real_lenses(tmp_path, keys, models):
    catalogue = mock(n=1, subhaloes="none", out=tmp_path / "mock", **keys)
    table = write_lens_table(tmp_path / "cutouts", Catalogue(catalogue).observation(range(1)), ["a"])
    folders = [detect(input=path, out=tmp_path / path.stem).parent for path in (catalogue, table)]
    summaries = [json.loads((folder / "summary.json").read_text()) for folder in folders]
    assert [summary["model"] for summary in summaries] == models
    assert [summary["status"] for summary in summaries] == [{"ok": 1}] * 2


def test_a_catalogue_is_measured_against_its_truth(tmp_path):
    nearby = {"z_lens": (0.3, 0.3), "z_source": (1.2, 1.2)}
    heavy = {"v_max": (100, 158), "r_max": (2, 6), "distance": (0.8, 1.2)}
    catalogue = mock(n=24, subhaloes="training", training=heavy, population=nearby, out=tmp_path / "mock")
    rows = read_table(detect(input=catalogue, out=tmp_path / "found"), ["score"])
    score = np.array([row.number("score", -np.inf) for row in rows])
    clumpy = Catalogue(catalogue).subhaloes(range(24)).count.numpy() > 0
    summary = json.loads((tmp_path / "found" / "summary.json").read_text())
    assert summary["auc"] == pytest.approx((score[clumpy, None] > score[~clumpy]).mean(), abs=0.02)
    assert sum(part["images"] for part in summary["completeness"]) == clumpy.sum()
    assert sum(part["detected"] for part in summary["completeness"]) == summary["detected"] > 0
    assert (tmp_path / "found" / "candidates.png").exists()

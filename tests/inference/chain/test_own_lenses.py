"""`simlens run` on tables with faults. A perfect fit stands in for gravitational imaging."""

import json
from dataclasses import replace

import pytest

import simlens as sl
from sensitivity.imaging import imaging
from simlens.runtime.tables import read_table
from tests.sensitivity.oracles import true_analysis


@pytest.fixture
def lenses(scene, hst, tmp_path, monkeypatch):
    """Writes a table from rows of name, band and the number of one of three images. Image 0 is fitted poorly."""
    camera = replace(hst, size=70)
    images = sl.Renderer(camera, "cpu").observe(scene[[0, 0, 0]])
    sl.write_lens_table(tmp_path, images, ["0", "1", "2"])

    def analyse(observation, *_, **__):
        analysis = true_analysis(scene, camera, observation.to("cpu"))
        return replace(analysis, status="poor_fit") if observation.image.cpu().equal(images.image[:1]) else analysis

    def table(*rows):
        lines = [f"{name},{band},00000{image}_{image}.fits,0.3,1.2,subtracted\n" for name, band, image in rows]
        (tmp_path / "table.csv").write_text("name,band,file,z_lens,z_source,lens_light\n" + "".join(lines))
        return {"input": tmp_path / "table.csv", "out": tmp_path / "out"}

    monkeypatch.setattr("detector.imaging.detector.analyse", analyse)
    return table


def test_a_failed_first_band_keeps_the_lens_and_a_repeated_image_is_refused(lenses):
    report = sl.run(**lenses(("a", "V", 0), ("a", "I", 1), ("copy", "I", 1), ("b", "I", 2)), model="imaging")
    summary = json.loads(report.with_name("summary.json").read_text())
    assert [(lens["name"], lens["band"]) for lens in summary["lenses"]] == [("a", "I"), ("b", "I")]
    assert summary["posterior"]["lenses"] == 2
    assert "repeats the image of a" in summary["posterior"]["left_out"]["copy"]


@pytest.mark.parametrize("model", ["m2", "imaging"])
def test_there_is_a_report_and_every_model_whatever_the_statuses(lenses, model, caplog):
    report = sl.run(**lenses(("a", "V", 0)), model=model)
    (row,), page = read_table(report.with_name("imaging.csv"), []), report.read_text()
    assert (row.text("status"), row.number("einstein_radius"), row.boolean("detected")) == ("poor_fit", 1.1, False)
    assert "No lens could be judged" in page and "Check the PSF" in page and "<img" in page
    assert not report.with_name("posterior.csv").exists()
    assert "Lenses with a verdict: 0 of 1" in caplog.text


def test_imaging_without_any_result_says_so(lenses, caplog):
    imaging(**lenses(("a", "V", 0)))
    assert caplog.messages == ["No image gave a result (a V: poor_fit)."]


def test_names_that_differ_by_case_are_refused_before_any_work(lenses, monkeypatch):
    keys = lenses(("J1a", "I", 1), ("J1A", "V", 2))
    monkeypatch.delattr("detector.imaging.detector.analyse")
    with pytest.raises(sl.InputError, match="J1a and J1A differ only by case"):
        sl.run(**keys, model="imaging")

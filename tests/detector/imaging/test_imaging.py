"""Gravitational imaging, and the whole chain on a table, from raw cutouts."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from astropy.io import fits

import simlens
from detector.imaging.detector import ImagingDetector, is_detection
from detector.imaging.mass import KINDS
from inference.chain.command import run
from inference.commands import posterior
from sensitivity.commands import sensitivity
from sensitivity.imaging import imaging
from sensitivity.maps.map import read_maps
from sensitivity.samples.sample import LensSample
from simlens.dark_matter.subhaloes import Host
from simlens.lens_table import read_lens_table, write_lens_table
from simlens.observing.observation import Observation
from simlens.runtime.runs import Run
from simlens.runtime.shards import Shards
from simlens.runtime.tables import read_table, write_table

AWKWARD = "=<b>Ł & ../x"
QUICK = {"source_pixels": [300], "regularisation": "adaptive_gradient"}


@pytest.fixture(scope="module")
def cutouts(scene, hst):
    """The same lens with a subhalo of 10^9.7 M☉ at (0.9″, 0.6″), and without."""
    lit = replace(scene, light=simlens.LensLight.of(flux=300, half_light_radius=1.2))
    sample = LensSample([""], lit, Host.all_of(lit, 67.74), [], KINDS["pseudo_jaffe"], "", 0)
    clumpy = sample.one_halo_each(0, *np.array([[9.7], [0.9], [0.6]]), np.random.default_rng(0))
    renderer = simlens.Renderer(replace(hst, size=(84, 92)), "cpu", keep_lens_light=True)
    return Observation.join([renderer.observe(one, seed) for seed, one in enumerate((clumpy, lit))])


@pytest.fixture(scope="module")
def analysed(cutouts):
    return [ImagingDetector(device="cpu", **QUICK).analyse(one) for one in cutouts.split(1)]


def table(folder, observation, names, **columns):
    path = write_lens_table(folder, observation, names)
    rows = [{key: row.label(key) for key in row.columns} | columns for row in read_table(path, [])]
    write_table(path, list(rows[0]), [*rows, rows[0] | {"name": "lost", "file": "missing.fits"}])
    return path


def test_a_subhalo_is_found_weighed_and_counted(cutouts, tmp_path, device):
    lenses = table(tmp_path, cutouts, [AWKWARD, "smooth"], r_eff_kpc=5, log_stellar_mass=11)
    path = imaging(input=lenses, out=tmp_path / "out", device=str(device), **QUICK)
    clumpy, smooth, lost = read_table(path, ["name"])
    assert (clumpy.text("name"), clumpy.boolean("detected"), smooth.boolean("detected")) == (AWKWARD, True, False)
    assert clumpy.number("log_subhalo_mass") == pytest.approx(9.7, abs=0.12)
    assert (clumpy.number("x_pixel"), clumpy.number("y_pixel")) == pytest.approx((45.5 + 18, 41.5 + 12), abs=2)
    assert (clumpy.number("east"), clumpy.number("north")) == pytest.approx((-0.88, 0.63), abs=0.1)
    assert smooth.number("delta_log_evidence") < 10
    assert smooth.number("einstein_radius") == pytest.approx(1.1, rel=0.02)
    assert lost.text("status").startswith("bad_input") and "missing.fits" in lost.text("status")
    assert len(list(path.parent.glob("lenses/*.png"))) == 2

    first, second = read_maps(path.with_name("sensitivity.fits"))
    assert first.name == AWKWARD
    assert 8 < np.nanmin(second.log_mass) < 9.7
    assert 0.3 < second.header["MASSDARK"] / second.host_mass * 4 * np.pi * 1.1**2 / second.header["AREA"] < 1.3
    inputs = {"sensitivity": path.with_name("sensitivity.fits"), "detections": path, "out": tmp_path / "posterior"}
    with pytest.raises(simlens.InputError, match="mass_function=power_law"):
        posterior(**inputs)
    summary = json.loads(posterior(**inputs, mass_function="power_law").with_name("summary.json").read_text())
    assert (summary["lenses"], summary["detections"], list(summary["left_out"])) == (2, 1, ["lost"])


@pytest.mark.parametrize(("second", "failed"), [(0, ""), (1, "bands")])
def test_a_detection_must_show_in_the_lenss_other_bands(cutouts, analysed, tmp_path, monkeypatch, second, failed):
    rows = [replace(row, name="one") for row in read_lens_table(write_lens_table(tmp_path, cutouts, ["a", "b"]))]
    results = iter([analysed[0], analysed[second]])
    monkeypatch.setattr(ImagingDetector, "analyse", lambda *args, **keys: dict(next(results)))
    first = ImagingDetector().analyse_table(Run(tmp_path / "out", "bands", Shards(tmp_path / "out")), rows)[0]
    assert (first["failed_criteria"], is_detection(first)) == (failed, not failed)


def test_a_lens_whose_slope_is_at_its_limit_gets_no_map(cutouts, tmp_path, monkeypatch):
    monkeypatch.setattr("detector.imaging.evidence.SLOPES", (1.32, 1.7))
    lenses = write_lens_table(tmp_path, cutouts[1], ["steep"])
    with pytest.raises(simlens.InputError, match="slope_at_limit"):
        sensitivity(input=lenses, out=tmp_path / "maps")


def test_a_luminous_satellite_is_no_dark_subhalo(cutouts, tmp_path, device):
    y, x = torch.meshgrid(torch.arange(84) - 53.5, torch.arange(92) - 63.5, indexing="ij")
    lit = replace(cutouts[0], image=cutouts[0].image + 0.3 * (-(x**2 + y**2) / 8).exp())
    lenses = table(tmp_path, lit, ["host"], satellite_x_pixel=63.5, satellite_y_pixel=53.5)
    path = imaging(input=lenses, out=tmp_path / "out", device=str(device), **QUICK)
    row, (one,) = read_table(path, ["name"])[0], read_maps(path.with_name("sensitivity.fits"))
    assert (row.text("status"), row.boolean("detected")) == ("ok", False)
    assert row.number("log_satellite_mass") == pytest.approx(9.7, abs=0.3)
    middle = len(one.log_mass) // 2
    assert np.isinf(one.log_mass[middle + 7 : middle + 18, middle + 13 : middle + 23]).all()


def test_noise_and_tiny_images_get_a_status(cutouts, device):
    smooth = replace(cutouts[1], has_lens_light=torch.tensor([False]))
    noise = replace(smooth, image=smooth.noise * torch.randn(smooth.image.shape, generator=torch.manual_seed(0)))
    for observation in (noise, smooth.cropped(20)):
        found = ImagingDetector(device=device, **QUICK)(observation)
        assert found.status[0] != "ok" and not found.detected[0] and np.isnan(found.score[0])


def test_the_whole_chain_on_a_table(cutouts, tmp_path):
    lenses, keys = (
        table(tmp_path, cutouts[1], [AWKWARD]),
        {"calls": 60, "trials": 40, "half_mode_masses": [], "cutoffs": []},
    )
    report = run(input=lenses, out=tmp_path / "network", **keys)
    page, summary = report.read_text(), json.loads(report.with_name("summary.json").read_text())
    assert "<b>Ł" not in page and page.count("=&lt;b&gt;Ł &amp; ../x") == 2
    assert page.count("<h2 id=") == 2 and "<li>lost: bad_input" in page
    assert (summary["detector"]["model"], summary["posterior"]["lenses"], summary["posterior"]["detections"]) == (
        "m2",
        1,
        0,
    )
    assert summary["lenses"][0]["mu_sub"] > 0
    assert fits.getval(report.with_name("sensitivity.fits"), "DETECTOR", 1) == summary["detector"]["fingerprint"]

    report = run(input=lenses, out=tmp_path / "imaging", model="imaging")
    summary = json.loads(report.with_name("summary.json").read_text())
    assert (
        summary["detector"]["fingerprint"].startswith("gi-") and "M_max" in summary["posterior"]["mass_definition"][0]
    )
    alone = sensitivity(input=lenses, out=tmp_path / "maps", model="imaging", mass_function="half_mode")
    np.testing.assert_allclose(fits.getdata(alone, 1), fits.getdata(report.with_name("sensitivity.fits"), 1), atol=1e-3)


def test_the_subhalo_in_j0946_is_found_blind(real_data):
    (row,) = (row for row in read_lens_table(real_data / "slacs" / "lenses.csv") if row.name == "J0946+1006")
    found = ImagingDetector(source_pixels=[550]).analyse(row.load())
    assert is_detection(found)
    assert 1.15 < found["distance"] < 1.35
    assert 0.5 < 10 ** found["log_subhalo_mass"] / 3.5e9 < 2

"""Gravitational imaging, and the whole chain on a table, from raw cutouts."""

import json
from dataclasses import astuple, replace

import numpy as np
import pytest
import torch
from astropy.io import fits

import simlens
from detector.detect import detect
from detector.imaging.detector import ImagingDetector, across_bands
from inference.chain import run
from inference.commands import posterior
from sensitivity.commands import sensitivity
from sensitivity.imaging import imaging
from sensitivity.maps import read_maps
from simlens.dark_matter.subhaloes import HaloSettings, Host, radii
from simlens.lens_table import read_lens_table, write_lens_table
from simlens.observing.observation import Observation
from simlens.runtime.tables import read_table, write_table

AWKWARD = "=<b>Ł & ../x"
QUICK = {"source_pixels": [300], "regularisation": "adaptive_gradient"}


def with_multipoles(scene):
    amplitude, angle = torch.tensor([[[0.01, 0.01, 0.01]], [[0.5, 2.0, 4.0]]], dtype=torch.float64)
    return replace(scene, lens=replace(scene.lens, multipole_amplitude=amplitude, multipole_angle=angle))


@pytest.fixture(scope="module")
def cutouts(scene, hst):
    """The same lens, which has multipoles, with a subhalo of 10^9.7 M☉ at (0.9″, 0.6″) and without."""
    lit = replace(with_multipoles(scene), light=simlens.LensLight.of(flux=300, half_light_radius=1.2))
    radius = radii(10**9.7, *Host.all_of(lit, 67.74), HaloSettings(profile="pseudo_jaffe"))
    clumpy = lit.with_subhaloes(simlens.Subhaloes.of(10**9.7, 0.9, 0.6, radius, simlens.PseudoJaffe()))
    renderer = simlens.Renderer(replace(hst, size=(84, 92)), "cpu", keep_lens_light=True)
    return Observation.join([renderer.observe(one, seed) for seed, one in enumerate((clumpy, lit))])


@pytest.fixture(scope="module")
def imaged(cutouts, tmp_path_factory, device):
    """The `imaging.csv` of both."""
    folder = tmp_path_factory.mktemp("imaged")
    lenses = table(folder, cutouts, [AWKWARD, "smooth"], r_eff_kpc=5, log_stellar_mass=11)
    return imaging(input=lenses, out=folder / "out", device=str(device), **QUICK)


@pytest.fixture(scope="module")
def analysed(imaged):
    return simlens.ImagingResult.load(imaged.with_name("imaging.npz"))


def table(folder, observation, names, **columns):
    path = write_lens_table(folder, observation, names)
    rows = [{key: row.label(key) for key in row.columns} | columns for row in read_table(path, [])]
    write_table(path, list(rows[0]), [*rows, rows[0] | {"name": "lost", "file": "missing.fits"}])
    return path


def test_a_subhalo_is_found_weighed_and_counted(imaged, tmp_path):
    path = imaged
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


def test_the_lenss_multipoles_are_fitted_and_no_subhalo(analysed, cutouts, scene, hst):
    smooth, renderer = analysed[1], simlens.Renderer(replace(hst, size=(84, 92)), "cpu")

    def misfit(image, model, factor):
        lens = replace(model.lens, multipole_amplitude=factor * model.lens.multipole_amplitude)
        return float(((image - renderer.image(replace(model, lens=lens))) / cutouts.noise[1]).square().sum())

    arcs, lumpy = cutouts.image[1] - torch.from_numpy(smooth.smooth.galaxy), with_multipoles(scene)
    without, fitted, doubled = (misfit(arcs, smooth.lens.scene(scene.geometry), factor) for factor in range(3))
    signal = misfit(renderer.image(lumpy), lumpy, 0)
    assert not smooth.detected
    assert fitted < arcs.numel() + 3 * np.sqrt(2 * arcs.numel())
    assert without - fitted == pytest.approx(signal, abs=2 * np.sqrt(signal))
    assert doubled - fitted == pytest.approx(without - fitted, rel=0.2), "χ² is lowest at the fitted amplitudes"


def test_the_quoted_mass_is_that_of_the_profile_that_won(analysed):
    clumpy = analysed[0]
    flipped = replace(clumpy.candidate, nfw=replace(clumpy.candidate.nfw, delta_log_evidence=1e4))
    for result, profile in ((clumpy, "pseudo_jaffe"), (replace(clumpy, candidate=flipped), "nfw")):
        row = result.cells()
        assert (row["profile"], row["log_subhalo_mass"]) == (profile, row[f"log_subhalo_mass_{profile}"])
    assert row["log_subhalo_mass_nfw"] > row["log_subhalo_mass_pseudo_jaffe"]


def test_either_profile_finds_the_projected_mass_that_the_arcs_measure(analysed, scene):
    """Within 0.3″, where their profiles cross. Further out, the best NFW halo holds more than the true, compact one."""
    (host,), candidate = Host.all_of(scene, 67.74), analysed[0].candidate

    def enclosed(profile, log_mass):
        kind = HaloSettings(profile=profile)
        scale = radii(10**log_mass, host, kind) / kind.shape.radius_per_scale / host.kpc_per_arcsec
        return log_mass + float(kind.shape.projected_mass(torch.tensor(0.3 / scale)).log10())

    for halo in (candidate.pseudo_jaffe, candidate.nfw):
        assert enclosed(halo.profile, halo.log_mass) == pytest.approx(enclosed("pseudo_jaffe", 9.7), abs=0.1)


def test_the_result_gives_the_verdicts_of_its_table(analysed, imaged):
    for ours, stored in zip(analysed.verdicts, simlens.Verdicts.load(imaged), strict=True):
        assert astuple(ours)[:4] == astuple(stored)[:4] and ours.identity == stored.identity
    assert analysed.verdicts[0].halo.log_mass == pytest.approx(analysed.table()["log_subhalo_mass"][0], abs=1e-4)


@pytest.mark.parametrize(("second", "failed"), [(0, ""), (1, "bands")])
def test_a_detection_must_show_in_the_lenss_other_bands(analysed, second, failed):
    first, _ = across_bands([replace(analysed[i], name="one") for i in (0, second)])
    assert (first.candidate.failed_criteria, first.detected) == (failed, not failed)


def test_a_lens_whose_slope_is_at_its_limit_gets_no_map(cutouts, tmp_path, monkeypatch):
    monkeypatch.setattr("detector.fit.status.SLOPES", (1.32, 1.7))
    lenses = write_lens_table(tmp_path, cutouts[1], ["steep"])
    with pytest.raises(simlens.InputError, match="slope_at_limit"):
        sensitivity(input=lenses, out=tmp_path / "maps", model="imaging")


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


def test_the_whole_chain_on_a_table(cutouts, analysed, tmp_path, monkeypatch):
    monkeypatch.setattr("detector.imaging.detector.analyse", lambda *_, **__: analysed[1])
    lenses = table(tmp_path, cutouts[1], [AWKWARD])
    report = run(input=lenses, out=tmp_path / "network", calls=60, trials=40, half_mode_masses=[], cutoffs=[])
    page, summary = report.read_text(), json.loads(report.with_name("summary.json").read_text())
    assert "<b>Ł" not in page and page.count("=&lt;b&gt;Ł &amp; ../x") == 2
    assert page.count("<h3 id=") == 2 and "Left out: <code>bad_input" in page
    assert summary["detector"]["model"] == "m2"
    assert (summary["posterior"]["lenses"], summary["posterior"]["detections"]) == (1, 0)
    assert summary["lenses"][0]["mu_sub"] > 0
    assert fits.getval(report.with_name("sensitivity.fits"), "DETECTOR", 1) == summary["detector"]["fingerprint"]
    alone = detect(input=lenses, out=tmp_path / "detect")
    assert alone.read_text() == report.with_name("detections.csv").read_text()

    report = run(input=lenses, out=tmp_path / "imaging", model="imaging")
    summary = json.loads(report.with_name("summary.json").read_text())
    assert summary["detector"]["fingerprint"].startswith("gi-")
    assert "M_max" in summary["posterior"]["mass_definition"][0]
    alone = sensitivity(input=lenses, out=tmp_path / "maps", model="imaging", mass_function="half_mode")
    np.testing.assert_allclose(fits.getdata(alone, 1), fits.getdata(report.with_name("sensitivity.fits"), 1), atol=1e-3)


def test_the_subhalo_in_j0946_is_found_without_hints(real_data):
    (row,) = (row for row in read_lens_table(real_data / "slacs" / "lenses.csv") if row.name == "J0946+1006")
    found = ImagingDetector(source_pixels=[550]).analyse(row.load())
    assert found.detected
    assert 1.15 < np.hypot(*found.candidate.best.offset) < 1.35
    assert 0.5 < 10**found.candidate.best.log_mass / 3.5e9 < 2

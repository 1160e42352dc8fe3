import json
import math
from dataclasses import replace

import numpy as np
import pytest
from astropy.io import fits
from astropy.wcs import WCS

import simlens as sl
from detector.modelling import command
from detector.modelling.command import model
from simlens.runtime.tables import read_table, write_table
from tests.detector.modelling import truth
from tests.detector.modelling.test_result import rendered
from tests.simlens.lens_table.test_frames import TAN, in_frame
from tests.simlens.lens_table.test_lens_table import save


@pytest.fixture
def fitted(monkeypatch):
    """The images of each lens that has been handed to a stand-in for the modeller."""
    calls = []

    def fit_lens(images, config):
        calls.append(images)
        return truth.true_fit(images, config)

    monkeypatch.setattr(command, "fit_lens", fit_lens)
    return calls


def table(folder, *rows):
    sl.write_lens_table(folder, truth.band_fit((40, 44), 0.1).observation, ["a"])
    rows = [{"file": "000000_a.fits"} | row for row in rows]
    write_table(folder / "lenses.csv", list({column: 0 for row in rows for column in row}), rows)
    return folder / "lenses.csv"


def test_bands_are_fitted_together_and_a_bad_one_is_left_out(tmp_path, fitted):
    lenses = table(
        tmp_path,
        {"name": "a", "band": "U", "file": "absent.fits"},
        {"name": "b", "file": "absent.fits"},
        {"name": "a", "band": "V", "zero_point": 25, "image_pixels": "(11.5 19.5) (31.5 20.5)"},
        {"name": "c"},
        {"name": "a", "band": "I", "z_lens": 0.3, "z_source": 1.2},
    )
    path = model(input=lenses, out=tmp_path / "run")
    a, b, c = read_table(path, [])
    assert sorted(map(len, fitted)) == [1, 2] and max(fitted, key=len)[0][1].images == ((-10, 0), (10, 1))
    assert [a.text(column) for column in ("name", "status", "band", "bands")] == ["a", "ok", "V", "2"]
    assert a.text("left_out").startswith("U: ") and "row 2" in a.text("left_out")
    assert a.number("source_magnitude") == pytest.approx(22.5) and a.number("log_einstein_mass") > 11
    assert a.number("lens_x_pixel") == pytest.approx(21.5 + truth.MASS.x / 0.1)
    assert b.text("status").startswith("bad_input") and "absent.fits" in b.text("status")
    assert c.text("status") == "ok" and c.label("log_einstein_mass") == c.label("galaxy_magnitude") == ""
    summary = json.loads(path.with_name("summary.json").read_text())
    assert summary["statuses"] == {"ok": 2, "bad_input": 1} and "absent.fits" in summary["message"]
    files = {file.name for file in path.with_suffix("").iterdir()}
    endings = ".fits", ".png", "_lenstronomy.npz"
    assert files == {"000001_b.fits", *(stem + ending for stem in ("000000_a", "000002_c") for ending in endings)}
    stored, in_memory = sl.LensModels.load(path), sl.model_lenses(lenses)
    np.testing.assert_array_equal(stored["a"].band("I").residual, in_memory["a"].band("I").residual)
    assert str(stored) == str(in_memory) == summary["message"]


def test_a_stopped_run_resumes_and_a_finished_one_is_not_redone(tmp_path, fitted, monkeypatch):
    keys = {"input": table(tmp_path, *({"name": name} for name in "abcde")), "figures": False}
    monkeypatch.setattr(command, "_LENSES_PER_SHARD", 2)
    whole, store = model(**keys, out=tmp_path / "whole", worker=0), command.store

    def stopping(path, number, one):
        if number == 3:
            (path.with_suffix("") / ".partial-1.d.fits").touch()
            raise KeyboardInterrupt
        return store(path, number, one)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(command, "store", stopping)
        model(**keys, out=tmp_path / "run")
    fitted.clear()
    for _ in range(2):
        path = model(**keys, out=tmp_path / "run")
        assert len(fitted) == 3 and path.read_bytes() == whole.read_bytes()
    assert sorted(file.suffix for file in path.with_suffix("").iterdir()) == [".fits"] * 5 + [".npz"] * 5


def test_a_catalogue_gives_names_redshifts_and_a_zero_point(tmp_path, fitted, hst):
    mocks = sl.MockGenerator(subhaloes="none")(2)
    mocks.save(tmp_path / "catalogue.h5")
    models = sl.LensModels.load(model(input=tmp_path / "catalogue.h5", out=tmp_path / "run", figures=False))
    assert models.names == mocks.names == sl.model_lenses(mocks).names
    assert models[1].critical_density == pytest.approx(float(mocks.scene.geometry.critical_density[1]), rel=1e-4)
    assert models[0].band().source_magnitude == pytest.approx(hst.zero_point - 2.5 * math.log10(truth.SOURCE_FLUX))


def test_bad_keys_are_refused_before_any_fit(tmp_path, fitted):
    for key in "cosmology", "effort":
        with pytest.raises(sl.InputError, match=key):
            model(input=table(tmp_path, {"name": "a"}), out=tmp_path / "run", **{key: "none"})
    assert not fitted and not (tmp_path / "run").exists()


def test_a_real_fit_of_a_lens_in_a_whole_frame(tmp_path, scene, hst, device):
    lit = replace(scene, light=sl.LensLight.of(flux=300, half_light_radius=1.2))
    seen, tiny = sl.Renderer(hst, "cpu", keep_lens_light=True).observe(lit), 2.0**-80
    image, noise = (in_frame(tiny * plane[0].numpy(), (700, 2500), 2300, 40) for plane in (seen.image, seen.noise))
    save(tmp_path / "a.fits", TAN, SCI=image, ERR=noise, PSF=seen.psf[0].numpy())
    zero_point = hst.zero_point + 2.5 * math.log10(tiny)
    (tmp_path / "t.csv").write_text(f"name,file,lens_x_pixel,lens_y_pixel,zero_point\na,a.fits,2366,101,{zero_point}\n")
    path = model(input=tmp_path / "t.csv", out=tmp_path / "run", effort="quick", device=str(device))
    (row,), (lens,) = read_table(path, []), sl.LensModels.load(path)
    band, centre = lens.band(), (2363.5 + 0.02 / 0.05, 103.5 - 0.03 / 0.05)
    assert row.text("status") == "ok" and row.number("einstein_radius") == pytest.approx(1.1, rel=0.02)
    assert (row.number("lens_x_pixel"), row.number("lens_y_pixel")) == pytest.approx(centre, abs=0.5)
    assert row.number("sky_position_angle") == pytest.approx(90 + math.degrees(0.5), abs=8)
    assert row.number("galaxy_magnitude") == pytest.approx(hst.zero_point - 2.5 * math.log10(300), abs=0.15)
    assert row.number("source_magnitude") == pytest.approx(hst.zero_point - 2.5 * math.log10(4), abs=0.3)
    assert row.number("source_half_light_radius") == pytest.approx(0.12, rel=0.25)

    data, header = fits.getdata(path.parent / row.text("model_file"), "DATA", header=True)
    rows, columns = np.nonzero(~band.mask)
    x, y = WCS(TAN).world_to_pixel_values(*WCS(header).pixel_to_world_values(columns, rows))
    np.testing.assert_array_equal(data[rows, columns], image[np.rint(y).astype(int), np.rint(x).astype(int)])
    difference = (rendered(lens.to_lenstronomy())[: len(data), : data.shape[1]] - band.arcs) / band.noise
    assert difference[rows, columns].std() < 0.02

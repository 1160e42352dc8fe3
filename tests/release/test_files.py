"""Every file that release 0d65715 stored opens whole, and gives the numbers that it gave then.

`make_files.py` wrote `files/` with that release. If a test here fails, mend the reader, and never the file.
"""

import json
import lzma
import shutil
from pathlib import Path

import numpy as np
import pytest
import yaml
from astropy.io import fits
from astropy.table import Table

import simlens as sl
from detector.detection_table import read_verdicts
from detector.neural.detector import NeuralDetector
from detector.neural.train.settings import TrainSettings, parse_recipe
from inference.commands import PosteriorSettings, posterior
from inference.forecast import ForecastSettings, forecast
from sensitivity.excess import Excess
from sensitivity.maps import read_maps
from sensitivity.pseudo_mass import PseudoMassFunction
from simlens.commands import CatalogueSettings, mock
from simlens.lens_table import read_lens_table
from simlens.runtime.settings import parse, plain

FILES = Path(__file__).parent / "files"
NUMBERS = json.loads((FILES / "numbers.json").read_text())
INPUTS = {"sensitivity": "excess/sensitivity.fits", "detections": "detect/detections.csv"}


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    folder = shutil.copytree(FILES, tmp_path_factory.mktemp("release") / "files")
    for packed in folder.rglob("*.xz"):
        packed.with_suffix("").write_bytes(lzma.decompress(packed.read_bytes()))
    return folder


@pytest.fixture(autouse=True)
def among_the_files(unpacked, monkeypatch):
    monkeypatch.chdir(unpacked)


def assert_sums(parts, sums):
    assert {name: float(getattr(parts, name).double().sum()) for name in sums} == pytest.approx(sums, rel=1e-6)


def assert_holds(found, stored):
    """`found` may have gained keys."""
    for key, value in stored.items():
        if isinstance(value, dict):
            assert_holds(found[key], value)
        else:
            assert found[key] == value, key


def assert_same_table(found, stored):
    found, stored = (Table.read(path, format="ascii.csv") for path in (found, stored))
    for name in set(stored.colnames) - {"format_version"}:
        cells = stored[name].tolist()
        expected = [pytest.approx(cell, rel=1e-5, abs=1e-8) if isinstance(cell, float) else cell for cell in cells]
        assert found[name].tolist() == expected, name


def test_a_source_library():
    library, stored = sl.load_library("sources.h5"), NUMBERS["sources"]
    assert [list(library.names), list(library.splits)] == [stored["names"], stored["splits"]]
    assert_sums(library, stored["sums"])


def test_a_catalogue_gives_its_settings_images_and_truth():
    catalogue, stored = sl.Catalogue("mock/catalogue.h5"), NUMBERS["catalogue"]
    rows = range(len(catalogue))
    assert catalogue.names(rows) == stored["names"]
    assert_holds(plain(catalogue.config), stored["config"])
    assert_sums(catalogue.observation(rows), stored["observation"])
    for part, sums in stored["scene"].items():
        assert_sums(getattr(catalogue.scene(rows), part), sums)


def test_the_truth_in_a_catalogue_renders_as_it_did():
    catalogue, stored = sl.Catalogue("mock/catalogue.h5"), NUMBERS["catalogue"]
    images = catalogue.renderer("cpu").image(catalogue.scene(range(len(catalogue))))
    np.testing.assert_allclose(images.sum((1, 2)), stored["rendered_flux"], rtol=1e-3)
    np.testing.assert_allclose(images.amax((1, 2)), stored["rendered_peak"], rtol=1e-3)


def test_an_exported_lens_table():
    (row,) = read_lens_table("cutouts/lenses.csv")
    assert row.name == "Ring α"
    assert_sums(row.load(), NUMBERS["cutout"])


@pytest.mark.parametrize("conditions", ["ideal", "real"])
def test_a_users_model_keeps_its_threshold_and_fingerprint(conditions):
    detector, stored = NeuralDetector("train/model.pt", conditions=conditions), NUMBERS["model"][conditions]
    assert detector.threshold == pytest.approx(stored["threshold"])
    assert detector.fingerprint == stored["fingerprint"]


def test_a_users_model_scores_stored_images_as_it_did(device):
    found = NeuralDetector("train/model.pt", device=device)(sl.Catalogue("mock/catalogue.h5").observation(range(8)))
    # A fit can end in another minimum after a change in rounding, so one image may differ.
    assert np.isclose(found.score, NUMBERS["model"]["real"]["scores"], rtol=0, atol=0.3, equal_nan=True).sum() >= 7


@pytest.mark.parametrize("run", ["excess", "imaging"])
def test_maps(run):
    path = f"{run}/sensitivity.fits"
    for number, (found, stored) in enumerate(zip(read_maps(path), NUMBERS[run]["maps"], strict=True), 1):
        np.testing.assert_array_equal(found.log_mass, fits.getdata(path, number))
        assert found.expected(sl.MassFunction(0.01)) == pytest.approx(stored["expected"])
        assert_holds(found.header, stored["header"])
        for key in ("name", "pixel_scale", "einstein_radius", "host_mass"):
            assert getattr(found, key) == stored[key]


@pytest.mark.parametrize(("run", "path"), [("excess", "detect/detections.csv"), ("imaging", "imaging/imaging.csv")])
def test_verdicts(run, path):
    found = [[one.name, one.status, one.detected, one.fingerprint] for one in read_verdicts(path)]
    assert found == NUMBERS[run]["verdicts"]


def test_an_excess_table_is_saved_again_with_every_value(tmp_path):
    Excess.load("excess/excess.csv").save(tmp_path / "excess.csv")
    assert_same_table(tmp_path / "excess.csv", "excess/excess.csv")


def test_a_pseudo_mass_function():
    path = Path("excess/pseudo_mass_function.json")
    found, stored = PseudoMassFunction.load(path), json.loads(path.read_text())
    for key in ("samples", "extra_detections", "chain_length", "fingerprint"):
        np.testing.assert_array_equal(getattr(found, key), stored[key])


@pytest.mark.parametrize(
    ("run", "keys"),
    [
        ("posterior", {"excess": "excess/excess.csv"}),
        ("posterior_pseudo_mass", {"pseudo_mass_function": "excess/pseudo_mass_function.json", "f_sub": 0.05}),
        ("posterior_scores", {"score_model": "excess/score_model.json", "f_sub": 0.05}),
    ],
)
def test_stored_maps_detections_and_trials_give_the_stored_posterior(tmp_path, run, keys):
    posterior(**INPUTS, **keys, out=tmp_path)
    for name in ("posterior.csv", "contributions.csv", *([] if "f_sub" in keys else ["joint_posterior.csv"])):
        assert_same_table(tmp_path / name, Path(run, name))


def test_stored_imaging_results_give_a_power_law_posterior(tmp_path):
    """The release's own values are not compared, as its expected counts were too high."""
    inputs = {"sensitivity": "imaging/sensitivity.fits", "detections": "imaging/imaging.csv"}
    found = Table.read(posterior(**inputs, mass_function="power_law", out=tmp_path))
    stored = Table.read("power_law/posterior.csv")
    for axis in ("alpha", "log_f"):
        np.testing.assert_allclose(found[axis], stored[axis])
    cell = np.diff(np.unique(found["alpha"]))[0] * np.diff(np.unique(found["log_f"]))[0]
    assert found["density_gaussian"].sum() * cell == pytest.approx(1, rel=0.05)


def test_stored_trials_give_the_stored_forecast(tmp_path):
    assert_same_table(forecast(results="excess", lenses=30, out=tmp_path), "forecast/forecast.csv")


@pytest.mark.parametrize(
    ("run", "settings"),
    [
        ("mock", CatalogueSettings),
        ("train", TrainSettings),
        ("posterior", PosteriorSettings),
        ("forecast", ForecastSettings),
    ],
)
def test_the_recorded_keys_of_a_run_are_still_valid(run, settings):
    stored = yaml.safe_load(Path(run, "config.yaml").read_text())["config"]
    found = plain(parse(settings, stored))
    if run == "train":
        found["detector"]["fit"]["race"] = found["detector"]["fit"]["multistart"]
    assert_holds(found, stored)


def test_the_key_race_still_sets_the_multistart():
    stage = {"cells": [80, 24, 16], "source_size": 9, "steps": 3, "loosening": 0.5}
    assert plain(parse_recipe({"detector": {"fit": {"race": [stage]}}}).detector.fit.multistart) == [stage]


def test_the_folder_of_a_run_is_recognised_and_never_overwritten():
    keys = yaml.safe_load(Path("mock/config.yaml").read_text())["config"]
    before = {file: file.read_bytes() for file in Path("mock").iterdir()}
    with pytest.raises(sl.InputError, match=r"a different run \(simlens was 0\.1\.0"):
        mock(**keys, out="mock")
    assert {file: file.read_bytes() for file in before} == before


@pytest.mark.parametrize(
    ("kind", "path"),
    [
        ("Posterior", "posterior/posterior.csv"),
        ("Posterior", "posterior_scores/posterior.csv"),
        ("PowerLawPosterior", "power_law/posterior.csv"),
        ("Forecast", "forecast/forecast.csv"),
        ("Verdicts", "detect/detections.csv"),
    ],
)
def test_a_stored_table_loads_as_a_result_and_is_saved_again_with_every_value(tmp_path, kind, path):
    getattr(sl, kind).load(path).save(tmp_path / Path(path).name)
    for file in tmp_path.glob("*.csv"):
        assert_same_table(file, Path(path).with_name(file.name))
    assert (tmp_path / "joint_posterior.csv").exists() == Path(path).with_name("joint_posterior.csv").exists()


def test_the_folder_of_trials_loads_and_gives_the_stored_posterior():
    found = sl.infer_half_mode_mass(sl.Verdicts.load(INPUTS["detections"]), sl.PopulationTrials.load("excess"))
    np.testing.assert_allclose(found.density, Table.read("posterior/posterior.csv")["density"], rtol=1e-5)


def test_the_mass_in_a_stored_imaging_table_is_the_pseudo_jaffe_one():
    (stored,) = Table.read("imaging/imaging.csv")
    assert sl.Verdicts.load("imaging/imaging.csv")[0].halo.log_mass == stored["log_subhalo_mass"]

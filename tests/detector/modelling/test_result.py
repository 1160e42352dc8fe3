import json
import math
from dataclasses import replace

import numpy as np
import pytest
from astropy import constants, units
from astropy.coordinates import SkyCoord
from astropy.cosmology import Planck15
from astropy.io import fits
from astropy.wcs import WCS

import simlens as sl
from detector.fit.result import MEASURED, LensFit
from detector.modelling.export import write_lenstronomy
from detector.modelling.figure import critical_curves
from simlens.lens_table import LensImage
from simlens.runtime.records import flattened
from tests.detector.modelling import truth
from tests.detector.modelling.truth import MASS, band_fit, lens_fit

PLAIN = replace(MASS, multipole_amplitude=np.zeros(3), ripples=0 * MASS.ripples, companions=np.zeros((0, 3)))


def sky(ctype=("RA---TAN", "DEC--TAN")):
    wcs = WCS(naxis=2)
    wcs.wcs.ctype, wcs.wcs.crval, wcs.wcs.crpix = ctype, (150, 60), (900, -300)
    wcs.wcs.cd = np.array([[-3, 4], [4, 3]]) / 100 / 3600
    wcs.wcs.set()
    return wcs


@pytest.fixture(scope="module")
def bands():
    return replace(band_fit(), corner=np.array([7, 3])), band_fit((50, 50), 0.1, angle=0.6)


def modelled(bands, wcs=None, name="θ' / =1"):
    first = LensImage(bands[0].observation, (2000, 1000), wcs, unit="electron/s", zero_point=25.0)
    second = LensImage(bands[1].observation, unit="MJy/sr", flux_scale=2.0**-70, zero_point=-28.0)
    return sl.LensModel.of(lens_fit(*bands), name, {"V": first, "é": second}, "Planck15", "H: it is absent.")


@pytest.fixture(scope="module")
def model(bands):
    return modelled(bands, sky())


def assert_same(first, second):
    ours, theirs = flattened(first), flattened(second)
    assert ours.keys() == theirs.keys()
    for name, array in ours.items():
        assert (array.dtype, array.shape) == (theirs[name].dtype, theirs[name].shape), name
        if name.endswith(".source"):
            np.testing.assert_allclose(array, theirs[name], rtol=1e-6)
        else:
            np.testing.assert_array_equal(array, theirs[name], name)


@pytest.mark.parametrize("ctype", [("RA---TAN", "DEC--TAN"), ("GLON-TAN", "GLAT-TAN")])
def test_places_are_those_of_the_users_file(bands, ctype, tmp_path):
    model, wcs = modelled(bands, sky(ctype)), sky(ctype)
    row, x, y = model.cells(), 2007 + 49.5 + MASS.x / 0.05, 1003 + 44.5 + MASS.y / 0.05
    assert (row["lens_x_pixel"], row["lens_y_pixel"]) == pytest.approx((x, y))
    centre, major = (wcs.pixel_to_world(x + r * math.cos(0.5), y + r * math.sin(0.5)).icrs for r in (0, 5))
    assert centre.separation(SkyCoord(row["ra"], row["dec"], unit="deg")).arcsec < 1e-4
    assert row["sky_position_angle"] == pytest.approx(centre.position_angle(major).deg % 180, abs=1e-3)

    model.save(tmp_path / "a.fits")
    with fits.open(tmp_path / "a.fits") as file:
        file.verify("exception")
        in_source = (np.array([MASS.x, MASS.y]) - truth.SOURCE_CENTRE) / truth.SOURCE_SCALE + 23.5
        for offset in np.array([[0, 0], [0.5, 0.2]]):
            expected = wcs.pixel_to_world(*([x, y] + offset / 0.05))
            places = {("SOURCE", 1): in_source + offset / truth.SOURCE_SCALE}
            places["RESIDUAL", 1] = places["MASK", 1] = [x - 2007, y - 1003] + offset / 0.05
            places["DATA", 2] = model.bands[1].pixel(*np.add([MASS.x, MASS.y], offset))
            for extension, pixel in places.items():
                assert WCS(file[extension].header).pixel_to_world(*pixel).separation(expected).arcsec < 1e-4, extension


def test_light_and_mass(model):
    row = model.cells()
    assert row["galaxy_magnitude"] == pytest.approx(25 - 2.5 * math.log10(truth.GALAXY_FLUX))
    assert row["source_magnitude"] == pytest.approx(22.5)
    assert row["source_half_light_radius"] == pytest.approx(truth.SOURCE_SIGMA * math.sqrt(2 * math.log(2)), rel=0.02)
    np.testing.assert_allclose(model.band().source_position - truth.SOURCE_CENTRE, [0.08, -0.03], atol=2e-3)
    assert model.band("é").source_magnitude == pytest.approx(-28 - 2.5 * math.log10(10 * 2.0**-70))
    near, far = Planck15.angular_diameter_distance([0.3, 1.2])
    between = far - near * 1.3 / 2.2
    mass = constants.c**2 / (4 * constants.G) * near * far / between * (1.1 * units.arcsec).to_value("rad") ** 2
    assert row["log_einstein_mass"] == pytest.approx(math.log10(mass.to_value("Msun")), abs=1e-4)
    assert row["log_einstein_mass_error"] == pytest.approx(math.log10(1.105**2 / 1.095**2), rel=1e-3)
    assert (row["slope_error"], row["band"], row["bands"], row["companions"]) == (0.02, "V", 2, 1)


def test_what_is_unknown_is_empty(bands, tmp_path):
    unknown = replace(bands[0].observation, z_source=bands[0].observation.z_source * math.nan)
    model = sl.LensModel.of(lens_fit(bands[0]), "a", {"": LensImage(unknown)}, "Planck15")
    empty = {"ra", "dec", "sky_position_angle", "galaxy_magnitude", "source_magnitude"}
    assert set(model.table().colnames) - set(model.cells()) == empty | {"log_einstein_mass", "log_einstein_mass_error"}
    model.save(tmp_path / "a.fits")
    assert fits.getval(tmp_path / "a.fits", "WCSNAME", "DATA") == "nominal"


def test_the_fits_file_holds_everything(model, tmp_path):
    model.save(path := tmp_path / "a.fits")
    assert_same(sl.LensModel.load(path), model)
    with fits.open(path) as file:
        for version, unit, scale in (1, "electron/s", 1), (2, "MJy/sr", 2.0**-70):
            data, noise, fitted, residual = (file[name, version] for name in ("DATA", "NOISE", "MODEL", "RESIDUAL"))
            assert {one.header["BUNIT"] for one in (data, noise, fitted, residual, file["SOURCE", version])} == {unit}
            np.testing.assert_allclose(data.data - fitted.data, residual.data)
            assert residual.data.std() / scale == pytest.approx(truth.NOISE, rel=0.05)
            source = file["SOURCE", version]
            magnitude = source.header["MAGZERO"] - 2.5 * math.log10(source.data.sum())
            assert magnitude == pytest.approx(file["BANDS"].data["source_magnitude"][version - 1], abs=1e-4)
        assert file["SOURCE", 2].data.max() == pytest.approx(file["ARCS", 2].data.max(), rel=0.5, abs=0)
        assert tuple(file["MASS"].data["parameter"]) == MEASURED
        np.testing.assert_array_equal(file["MASS"].data["covariance"], MASS.covariance)
        np.testing.assert_array_equal(file["COMPANIONS"].data.tolist(), MASS.companions)


def test_a_damaged_foreign_or_later_file_is_refused(model, tmp_path):
    model.save(path := tmp_path / "a.fits")
    whole = path.read_bytes()
    with fits.open(path) as file:
        between_extensions = file.fileinfo(5)["hdrLoc"]
    for length in between_extensions, len(whole) // 2 + 100:
        path.write_bytes(whole[:length])
        with pytest.raises(sl.InputError, match=r"a\.fits"):
            sl.LensModel.load(path)
    path.write_bytes(whole)
    for keyword, value, message in ("FORMATV", 2, "Upgrade"), ("FORMAT", "other", "is not a simlens lens model"):
        fits.setval(path, keyword, value=value)
        with pytest.raises(sl.InputError, match=message):
            sl.LensModel.load(path)


@pytest.mark.parametrize("name", ["models", "mine.csv"])
def test_many_models_are_indexed_saved_and_loaded(model, tmp_path, name):
    failed = sl.LensModel.of(LensFit("bad_input: no file."), "0001", {}, "Planck15")
    models = sl.LensModels([failed, model])
    models.save(tmp_path / name)
    loaded = sl.LensModels.load(tmp_path / name)
    assert str(loaded) == str(models) and "1 of 2" in str(loaded) and "no file" in str(loaded)
    assert loaded.names == ["0001", model.name] and model.name in loaded and len(loaded[1:]) == 1
    for column in models.table().itercols():
        np.testing.assert_array_equal(loaded.table()[column.name], column)
    assert_same(loaded[model.name], model)
    assert_same(loaded[0], failed)
    assert "<table" in loaded._repr_html_() and len(loaded.plot().axes) == 10
    with pytest.raises(sl.InputError, match="0001 has no model"):
        loaded.plot("0001")
    with pytest.raises(KeyError):
        loaded["absent"]


def test_critical_curves_and_caustics():
    sphere = replace(PLAIN, slope=2.0, axis_ratio=1.0, shear_1=0.0, shear_2=0.0)
    (curve,), (caustic,) = critical_curves(sphere)
    np.testing.assert_allclose(np.hypot(*(curve - [MASS.x, MASS.y]).T), 1.1, rtol=1e-3)
    np.testing.assert_allclose(caustic - [MASS.x, MASS.y], 0, atol=2e-3)
    assert len(critical_curves(replace(PLAIN, slope=1.6))[0]) == 2


def rendered(keywords):
    from lenstronomy.Util.class_creator import create_im_sim

    band = [keywords[f"kwargs_{part}"] for part in ("data", "psf", "numerics")]
    simulation = create_im_sim([band], "single-band", keywords["kwargs_model"])
    return simulation.image(keywords["kwargs_lens"], keywords["kwargs_source"])


def test_lenstronomy_renders_the_same_arcs(model, tmp_path):
    write_lenstronomy(tmp_path / "a.npz", model.mass, model.bands)
    with np.load(tmp_path / "a.npz") as file:
        stored = json.loads(file["keywords"].item(), object_hook=lambda one: file.get(one.get("array"), one))
    for band, from_file in zip(model.bands, stored, strict=True):
        for keywords in model.to_lenstronomy(band.band), from_file:
            assert keywords["kwargs_model"]["lens_model_list"] == ["EPL", "SHEAR", "SIS", "INTERPOL"]
            data, arcs = keywords["kwargs_data"], rendered(keywords)
            assert (band.arcs / band.noise).max() > 30 and np.std(
                (arcs[: len(band.arcs)] - band.arcs) / band.noise
            ) < 0.05
            misfit = ((data["image_data"] - arcs) / data["noise_map"])[keywords["likelihood_mask"]]
            assert len(misfit) == (~band.mask).sum() and misfit.std() == pytest.approx(1, abs=0.03)


def test_a_plain_lens_needs_only_lenstronomys_own_profiles():
    band = band_fit(mass=PLAIN)
    model = sl.LensModel.of(lens_fit(band, mass=PLAIN), "a", {"": LensImage(band.observation)}, "Planck15")
    keywords = model.to_lenstronomy()
    assert keywords["kwargs_model"]["lens_model_list"] == ["EPL", "SHEAR"]
    np.testing.assert_allclose(rendered(keywords)[: len(band.arcs)], band.arcs, atol=0.1 * truth.NOISE)

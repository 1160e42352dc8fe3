import pickle
from dataclasses import fields, replace

import numpy as np
import pytest
import torch
from astropy.io import fits
from astropy.wcs import WCS
from astropy.wcs.utils import proj_plane_pixel_scales

from simlens.lens_table import read_lens_table, write_lens_table
from simlens.observing.observation import Observation
from simlens.runtime.errors import InputError
from simlens.runtime.fits_images import read_image
from simlens.runtime.settings import MAX_IMAGE_SIZE
from simlens.runtime.tables import write_table

IMAGE = np.random.default_rng(0).integers(-20, 21, (40, 61)) / 64
SIGMA = np.random.default_rng(1).integers(8, 16, (40, 61)) / 64
PSF = np.array([[0, 0.5, 0], [0.25, 5, 0.75], [0, 0.25, 0.25]])
STEP = 0.05 / 3600
GOOD = {"name": "a", "file": "a.fits", "z_lens": 0.25, "z_source": 1.5}


def save(path, wcs=None, **planes):
    """A cutout file. A plane given as None is left out."""
    header = fits.Header({"CDELT1": -STEP, "CDELT2": STEP} if wcs is None else wcs)
    planes = {"SCI": IMAGE, "ERR": SIGMA, "PSF": PSF} | planes
    units = [fits.ImageHDU(plane, header, name=name) for name, plane in planes.items() if plane is not None]
    fits.HDUList([fits.PrimaryHDU(), *units]).writeto(path, overwrite=True)


def table(folder, *rows):
    write_table(folder / "lenses.csv", list({column: 0 for row in rows for column in row}), rows)
    return read_lens_table(folder / "lenses.csv")


def load(folder, **cells):
    return table(folder, GOOD | cells)[0].load()


def assert_clean(observation):
    assert observation.image.dtype == observation.noise.dtype == torch.float32
    np.testing.assert_array_equal(observation.image[0], IMAGE)
    np.testing.assert_allclose(observation.noise[0], SIGMA, rtol=1e-6)
    np.testing.assert_allclose(observation.psf[0], PSF / 7, rtol=1e-6)
    assert observation.pixel_scale.item() == pytest.approx(0.05)
    assert not observation.mask.any()


def test_defaults(tmp_path):
    save(tmp_path / "a.fits")
    (row,) = table(tmp_path, GOOD | {"noise": None, "lens_light": None, "pixel_scale": None})
    observation = pickle.loads(pickle.dumps(row)).load()
    assert_clean(observation)
    assert (observation.z_lens.item(), observation.z_source.item()) == (0.25, 1.5)
    assert observation.has_lens_light.item()
    assert (row.name, row.band, row.files) == ("a", "", (tmp_path / "a.fits",))
    assert row.r_eff_kpc is row.log_stellar_mass is row.satellite_pixel is None


def test_a_table_from_a_european_spreadsheet(tmp_path, monkeypatch):
    (tmp_path / "my cutouts").mkdir()
    save(tmp_path / "my cutouts/a.fits")
    (tmp_path / "t.csv").write_text(
        "My lenses;;;\r\n\r\nName;File;Z_Lens;Z_Source;Lens_Light;r_eff_kpc;"
        "satellite_x_pixel;satellite_y_pixel\r\n;;;\r\n"
        " 007 ;my cutouts\\a.fits; 0,25;1,125;Subtracted;5,5;0;3,5\r\n",
        encoding="utf-8-sig",
        newline="",
    )
    monkeypatch.chdir(tmp_path)
    (row,) = read_lens_table("t.csv")
    monkeypatch.chdir(tmp_path.parent)
    assert_clean(row.load())
    assert (row.name, row.r_eff_kpc, row.satellite_pixel) == ("007", 5.5, (0, 3.5))
    assert (row.load().z_source.item(), row.load().has_lens_light.item()) == (1.125, False)


@pytest.mark.parametrize("form", ["int16", "gzip", "tiles", "lower case", "primary", "degenerate axes"])
def test_fits_as_people_have_it(tmp_path, form):
    save(tmp_path / "clean.fits")
    name = "a.fits.gz" if form == "gzip" else "a.fits"
    with fits.open(tmp_path / "clean.fits", memmap=False, lazy_load_hdus=False) as units:
        if form == "int16":
            units[1].scale("int16", bscale=1 / 64, bzero=2)
        elif form == "tiles":
            units[1] = fits.CompImageHDU(IMAGE, units[1].header, compression_type="GZIP_1", quantize_level=0)
        elif form == "lower case":
            for unit in units[1:]:
                unit.header["EXTNAME"] = unit.name.lower()
        elif form == "primary":
            units = fits.HDUList([fits.PrimaryHDU(IMAGE, units[1].header["CDELT*"]), *units[2:]])
        elif form == "degenerate axes":
            units[1].data = IMAGE[None, None]
        units.writeto(tmp_path / name)
    assert_clean(load(tmp_path, file=name))
    assert read_image(tmp_path / name, "psf")[0].dtype == np.dtype(float)


@pytest.mark.parametrize("zero", [0, 32768])
def test_blank_integers_are_nan(tmp_path, zero):
    unit = fits.PrimaryHDU(np.int16([[-32768, 1]]))
    unit.header.update(BLANK=-32768, BZERO=zero)
    unit.writeto(tmp_path / "a.fits")
    np.testing.assert_array_equal(read_image(tmp_path / "a.fits")[0], [[np.nan, zero + 1]])


@pytest.mark.parametrize(
    "wcs",
    [
        {"CD1_1": 0.6 * STEP, "CD1_2": 0.8 * STEP, "CD2_1": 0.8 * STEP, "CD2_2": -0.6 * STEP, "CDELT1": 1},
        {"PC1_1": -STEP, "PC2_2": STEP, "CDELT1": 1, "CDELT2": 1, "CUNIT1": "DEGREES"},
        {"CDELT1": 50, "CDELT2": 50, "CUNIT1": "mas", "CUNIT2": "mas"},
    ],
)
def test_pixel_scale(tmp_path, wcs):
    save(tmp_path / "a.fits", wcs)
    assert_clean(load(tmp_path))
    assert load(tmp_path, pixel_scale=0.125).pixel_scale.item() == 0.125


@pytest.mark.parametrize(
    ("name", "power", "kind"),
    [
        ("noise_map.fits", 1, None),
        ("bavaria.fits", 1, None),
        ("a_rms.fits", 1, None),
        ("noise_variance.fits", 2, None),
        ("a_drz_wht.fits", -2, None),
        ("myWeights.fits", -2, None),
        ("inverse_variance.fits", -2, None),
        ("b.fits", 2, "Variance"),
        ("a_wht.fits", 1, "sigma"),
    ],
)
def test_noise_files(tmp_path, name, power, kind):
    save(tmp_path / "a.fits", ERR=SIGMA * 3)
    fits.writeto(tmp_path / name, SIGMA**power)
    assert_clean(load(tmp_path, noise=name, noise_kind=kind))


def test_noise_extensions(tmp_path):
    save(tmp_path / "a.fits", ERR=None, WHT=SIGMA**-2)
    assert_clean(load(tmp_path))
    save(tmp_path / "a.fits", ERR=SIGMA * 3, VAR=SIGMA**2)
    assert_clean(load(tmp_path, noise="a.fits[var]"))
    assert_clean(load(tmp_path, noise_kind="variance"))


@pytest.mark.parametrize(
    ("plane", "value"),
    [
        *[("SCI", value) for value in (np.nan, np.inf, -1e300)],
        *[("ERR", value) for value in (np.nan, 0, -1, 1e8)],
        *[("WHT", value) for value in (0, -1, 1e-16)],
        *[("MASK", value) for value in (1, 4, np.nan)],
    ],
)
@pytest.mark.parametrize("rows", [1, 38])
def test_bad_pixels_are_masked(tmp_path, plane, value, rows):
    bad = np.zeros(IMAGE.shape, bool)
    bad[: rows // 2 + 1 if plane == "MASK" else rows, 1:] = True  # A mask over the whole lens is refused.
    clean = {"SCI": IMAGE, "ERR": SIGMA, "WHT": SIGMA**-2, "MASK": 0}[plane]
    save(tmp_path / "a.fits", **{"ERR": None if plane == "WHT" else SIGMA, plane: np.where(bad, value, clean)})
    observation = load(tmp_path)
    np.testing.assert_array_equal(observation.mask[0], bad)
    np.testing.assert_array_equal(observation.image[0][~bad], IMAGE[~bad])
    assert observation.image.isfinite().all()
    assert observation.noise.min() > 0.1 and observation.noise.max() < 0.3


@pytest.mark.parametrize("unit", [1e-50, 1e-20, 1e3, 1e9, 1e45])
def test_any_flux_unit_survives_float32(tmp_path, unit):
    save(tmp_path / "a.fits", SCI=IMAGE * unit, ERR=SIGMA * unit)
    observation = load(tmp_path)
    assert not observation.mask.any()
    np.testing.assert_allclose((observation.image**2 / observation.noise**2)[0], (IMAGE / SIGMA) ** 2, rtol=1e-5)


@pytest.mark.parametrize(
    ("cells", "planes", "message"),
    [
        ({"z_lens": None}, {}, "z_lens is empty"),
        ({"z_lens": -99}, {}, "z_lens is -99"),
        ({"z_source": 0.25}, {}, "z_source .* must exceed z_lens"),
        ({"z_source": np.inf}, {}, "z_source is inf"),
        ({"name": None}, {}, "name is empty"),
        ({"name": "a"}, {}, "same name and band as row 2"),
        ({"file": None}, {}, "file is empty"),
        ({"file": "absent.fits"}, {}, "absent.fits does not exist"),
        ({"file": "x" * 300}, {}, "Cannot read"),
        ({"file": "lenses.csv"}, {}, "lenses.csv as FITS"),
        ({"psf": "b.fits[KERNEL]"}, {}, "b.fits has no image extension KERNEL"),
        ({"lens_light": "no"}, {}, "present or subtracted"),
        ({"noise_kind": "rms"}, {}, "sigma or variance or weight"),
        ({"pixel_scale": 50}, {}, "pixel_scale is 50"),
        ({"log_stellar_mass": 3e11}, {}, "log_stellar_mass is 3e"),
        ({"satellite_x_pixel": 3}, {}, "no column satellite_y_pixel"),
        ({"noise": "b.fits[RMS_WHT]"}, {"RMS_WHT": SIGMA}, "could be sigma or weight"),
        ({}, {"PSF": None}, "b.fits has no PSF extension"),
        ({}, {"ERR": None}, "b.fits has no ERR extension"),
        ({}, {"PSF": np.pad(PSF[1:, 1:], (0, 7))}, r"b.fits\[PSF\].*peaks at its edge"),
        ({}, {"PSF": PSF * np.nan}, r"b.fits\[PSF\].*NaN"),
        ({}, {"ERR": SIGMA.T}, r"b.fits\[ERR\] has shape \(61, 40\)"),
        ({}, {"ERR": SIGMA * 0}, r"positive sigma in .*b.fits\[ERR\]"),
        ({}, {"MASK": SIGMA}, r"b.fits\[MASK\] excludes every"),
        ({}, {"SCI": np.ones((2, 4, 4))}, "cube"),
        ({}, {"SCI": np.ones((1, MAX_IMAGE_SIZE + 1))}, f"limit of {MAX_IMAGE_SIZE}"),
        ({}, {"wcs": {}}, "no WCS. Give the pixel_scale"),
        ({}, {"wcs": {"CDELT1": 1, "CDELT2": 1}}, "3600″. Give the pixel_scale"),
        ({}, {"wcs": {"CDELT1": STEP, "CDELT2": 2 * STEP}}, "square pixels"),
    ],
)
def test_one_bad_lens_does_not_lose_the_others(tmp_path, cells, planes, message):
    save(tmp_path / "a.fits")
    save(tmp_path / "b.fits", **planes)
    first, bad, last = table(tmp_path, GOOD, GOOD | {"name": "b", "file": "b.fits"} | cells, GOOD | {"name": "c"})
    assert bad.name and all(path.is_file() for path in bad.files)
    with pytest.raises(InputError, match=rf"lenses\.csv, row 3: .*{message}"):
        bad.load()
    assert_clean(first.load())
    assert_clean(last.load())


@pytest.mark.parametrize("name", ["a.fits", "a.fits.gz"])
@pytest.mark.parametrize("kept", [0, 0.1, 0.5, 0.9])
def test_a_download_cut_short(tmp_path, name, kept):
    save(tmp_path / name, MASK=(IMAGE > 0.2).astype(float))
    content = (tmp_path / name).read_bytes()
    (tmp_path / name).write_bytes(content[: int(kept * len(content))])
    with pytest.raises(InputError, match=name):
        load(tmp_path, file=name)


@pytest.mark.filterwarnings("error")
def test_sloppy_headers_are_read_in_silence(tmp_path):
    save(tmp_path / "a.fits", {"CDELT1": STEP, "CDELT2": STEP, "BLANKS": 0, "NOTE": 1, "RADECSYS": "FK5"})
    content = (tmp_path / "a.fits").read_bytes()
    (tmp_path / "a.fits").write_bytes(content.replace(b"BLANKS", b"BLANK ").replace(b"NOTE    =", b"note\xe9   :"))
    assert_clean(load(tmp_path))


def test_two_chips_are_not_guessed_between(tmp_path):
    units = [fits.PrimaryHDU(), fits.ImageHDU(IMAGE, name="SCI"), fits.ImageHDU(SIGMA, name="SCI")]
    fits.HDUList(units).writeto(tmp_path / "a.fits")
    with pytest.raises(InputError, match="2 extensions named SCI"):
        read_image(tmp_path / "a.fits")
    np.testing.assert_array_equal(read_image(tmp_path / "a.fits", "2")[0], SIGMA)


@pytest.mark.parametrize(
    "header",
    ["ID,file,zl,zs", "Lens Name,Filename,z_d,z_src", "name,file,z_lens,z_source,ID,zs", "object,path,zl,zs,id"],
)
def test_other_names_for_the_required_columns(tmp_path, header):
    save(tmp_path / "a.fits")
    cells = ["J1", "a.fits", "0.25", "1.5", "7", "3"][: header.count(",") + 1]
    (tmp_path / "t.csv").write_text(f"My lenses\n{header}\n{','.join(cells)}\n")
    (row,) = read_lens_table(tmp_path / "t.csv")
    assert (row.name, row.load().z_lens.item(), row.load().z_source.item()) == ("J1", 0.25, 1.5)


def test_table_level_faults(tmp_path, caplog):
    for content, message in [("name,file,z_lens\n", "no column z_source"), (",".join(GOOD), "no lenses")]:
        (tmp_path / "t.csv").write_text(content)
        with pytest.raises(InputError, match=message):
            read_lens_table(tmp_path / "t.csv")
    table(tmp_path, GOOD | {"mask_file": "m.fits", "ra": 1})
    assert [message.split(": ")[-1] for message in caplog.messages] == ["mask_file is ignored. Did you mean mask?"]


def test_export_round_trip(tmp_path, device):
    names = ["../../up", "/root", "=1+1", "0001", "A", "a", "θ'\n" * 100]
    save(tmp_path / "a.fits", MASK=(IMAGE > 0.2).astype(np.uint8))
    observation = Observation.join([load(tmp_path)] * len(names))
    index = torch.arange(len(names))
    observation = replace(observation, z_lens=0.1 + index / 7, has_lens_light=index > 2)
    path = write_lens_table(tmp_path / "out", observation.to(device), names)
    rows = read_lens_table(path)
    assert [row.name for row in rows] == names
    assert set(path.parent.iterdir()) == {path, *(row.files[0] for row in rows)}
    loaded = Observation.join([row.load() for row in rows])
    for field in fields(Observation):
        torch.testing.assert_close(getattr(loaded, field.name), getattr(observation, field.name))
    np.testing.assert_allclose(proj_plane_pixel_scales(WCS(read_image(rows[0].files[0])[1])), STEP)
    assert fits.getval(rows[0].files[0], "BUNIT", "SCI") == "electron/s"
    with pytest.raises(InputError, match="different names"):
        write_lens_table(tmp_path / "out", observation, ["a"] * len(names))


def test_slacs(real_data):
    rows = read_lens_table(real_data / "slacs/lenses.csv")
    assert (len(rows), len({row.name for row in rows})) == (17, 11)
    for row in rows:
        observation = row.load()
        assert observation.pixel_scale.item() == pytest.approx(0.05, rel=1e-3)
        assert observation.psf.sum().item() == pytest.approx(1)
        assert not observation.mask.any()
        assert row.r_eff_kpc > 5 and row.log_stellar_mass > 11


def test_separate_files_without_a_wcs(real_data, tmp_path):
    names = {"file": "data", "noise": "noise_map", "psf": "psf", "mask": "mask_extra_galaxies"}
    paths = {key: real_data.absolute() / f"j0946_second_reduction/{name}.fits" for key, name in names.items()}
    (row,) = table(tmp_path, GOOD | paths | {"pixel_scale": 0.05})
    observation = row.load()
    assert row.files == tuple(paths.values())
    np.testing.assert_array_equal(observation.mask[0], fits.getdata(paths["mask"]) == 1)
    np.testing.assert_allclose(observation.noise[0], fits.getdata(paths["noise"]), rtol=1e-6)

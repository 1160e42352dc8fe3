"""Stamps, the library that holds them, and the FITS files that they come from."""

import subprocess
import sys
from dataclasses import replace

import h5py
import numpy as np
import pytest
import torch
from astropy.io import fits
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from simlens.runtime.errors import InputError
from simlens.sources.build import build_library, builtin_library, load_library
from simlens.sources.denoise import denoise, fine_noise
from simlens.sources.fits_input import fits_files, read_cutouts
from simlens.sources.fits_stamps import stamp_cutout
from simlens.sources.mosaic import mosaic_cutouts
from simlens.sources.stamp import make_galaxy, resample


def blob(shape, row, column, width, axis_ratio=1.0, angle=0.0):
    y, x = np.indices(shape) - np.array([row, column])[:, None, None]
    along, across = x * np.cos(angle) + y * np.sin(angle), y * np.cos(angle) - x * np.sin(angle)
    return np.exp(-(along**2 + (across / axis_ratio) ** 2) / (2 * width**2))


def noise(shape, sigma=0.01):
    return np.random.default_rng(0).normal(0, sigma, shape)


def galaxies_in(path, kind="auto"):
    return list(filter(None, map(make_galaxy, read_cutouts(path, kind))))


def assert_well_formed(stamps):
    offsets = np.arange(96) - 47.5
    assert stamps.dtype == np.float32
    assert stamps.min() >= 0
    np.testing.assert_allclose(stamps.sum(axis=(1, 2)), 1, atol=1e-5)
    assert np.count_nonzero(stamps) == np.count_nonzero(stamps[:, 2:-2, 2:-2])
    assert np.abs([stamps.sum(axis=1) @ offsets, stamps.sum(axis=2) @ offsets]).max() < 0.03
    assert (np.hypot(offsets[:, None], offsets) * (stamps > 0)).max(axis=(1, 2)).min() > 43
    rim = ndimage.binary_dilation(stamps == 0, np.ones((1, 3, 3)))
    assert ((stamps * rim).max(axis=(1, 2)) / stamps.max(axis=(1, 2))).max() < 0.08


def test_builtin_library():
    library = builtin_library()
    assert load_library(None) is library
    assert 270 <= len(library) <= 300
    assert len(library.indices("test")) >= 50
    assert_well_formed(library.stamps.numpy())


def test_importing_the_library_is_light():
    code = "import sys, simlens.sources.library; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert not {"astropy", "photutils", "skimage", "matplotlib"} & set(loaded.split())


def test_library_survives_a_round_trip_and_plots(tmp_path):
    library = builtin_library()
    library.save(tmp_path / "sources.h5")
    loaded = load_library(tmp_path / "sources.h5")
    assert (loaded.names, loaded.splits) == (library.names, library.splits)
    assert torch.equal(loaded.stamps, library.stamps)
    assert torch.equal(loaded.half_light_radius, library.half_light_radius)
    assert len(loaded.plot().axes) == 3


def test_bad_libraries_are_refused(tmp_path):
    library, path = builtin_library(), tmp_path / "sources.h5"
    with pytest.raises(InputError, match="no source library"):
        load_library(path)
    path.write_text("not HDF5")
    with pytest.raises(InputError, match="not a readable"):
        load_library(path)
    library.save(path)
    with h5py.File(path, "r+") as file:
        file.attrs["version"] = 2
    with pytest.raises(InputError, match="format 2"):
        load_library(path)
    with pytest.raises(InputError, match="Two galaxies are named"):
        replace(library, names=(library.names[0],) * len(library))
    with pytest.raises(InputError, match="test split"):
        replace(library, splits=("train",) * len(library)).indices("test")


@given(st.floats(3, 25), st.floats(0.4, 1), st.floats(0, np.pi), st.floats(0.01, 0.3), st.integers(-20, 20))
def test_any_galaxy_cut_at_an_isophote_gives_a_well_formed_stamp(width, axis_ratio, angle, isophote, unit):
    image = blob((161, 170), 80.3, 84.6, width, axis_ratio, angle)
    galaxy = make_galaxy(stamp_cutout("cut", 10.0**unit * image * (image > isophote)))
    assert_well_formed(galaxy.stamp[None])


def test_half_light_radius_and_orientation():
    galaxy = make_galaxy(stamp_cutout("round", blob((81, 90), 40, 44, 6)))
    assert galaxy.size == pytest.approx(6 * np.sqrt(2 * np.log(2)), rel=0.03)
    clumpy = blob((81, 90), 40, 44, 8) + 2 * blob((81, 90), 35, 54, 1.5)
    row, column = np.unravel_index(make_galaxy(stamp_cutout("clumpy", clumpy)).stamp.argmax(), (96, 96))
    assert (column - 47.5) / (47.5 - row) == pytest.approx(2, rel=0.2)
    assert column > 47.5


def test_shrinking_does_not_alias():
    stripes = np.tile(np.cos(2 * np.pi * np.arange(500) / 4.2), (500, 1))
    assert np.abs(resample(stripes, np.array([250, 250]), step=4.0)).max() < 0.01


def test_denoising_keeps_a_clump_and_removes_the_noise():
    truth = blob((80, 80), 40, 40, 12) + blob((80, 80), 30, 45, 1.5)
    noisy = truth + noise(truth.shape, 0.05)
    clean = denoise(noisy, fine_noise(noisy, truth < 0.1))
    assert (clean - truth).std() < 0.25 * 0.05
    assert clean[30, 45] == pytest.approx(truth[30, 45], rel=0.1)


def test_sky_neighbours_and_bad_pixels_are_removed():
    alone = blob((101, 101), 50, 50, 6, 0.6) + noise((101, 101))
    crowded = alone + 5 + 3 * blob((101, 101), 22, 78, 3)
    crowded[51, 53] = np.nan
    first, second = (make_galaxy(stamp_cutout("stamp", image)) for image in (alone, crowded))
    assert second.size == pytest.approx(first.size, rel=0.03)
    assert np.corrcoef(first.stamp.ravel(), second.stamp.ravel())[0, 1] > 0.99


def test_a_cosmic_ray_spoils_a_stamp():
    image = blob((61, 61), 30, 30, 6) + noise((61, 61))
    image[33, 34] += 10
    assert stamp_cutout("hit", image) is None


def test_every_way_of_storing_a_stamp_gives_the_same_galaxy(tmp_path):
    image = blob((61, 70), 30, 35, 5, 0.6, 1.0) + noise((61, 70))
    scaled = fits.PrimaryHDU(image.copy())
    scaled.scale("int16", "minmax")
    files = {
        "plain.fits": [fits.PrimaryHDU(image)],
        "zipped.fits.gz": [fits.PrimaryHDU(image.astype(">f4"))],
        "scaled.fits": [scaled],
        "cube.fits": [fits.PrimaryHDU(image[None])],
        "tiled.fits.fz": [fits.PrimaryHDU(), fits.CompImageHDU(image, quantize_level=64)],
        "named.fits": [fits.PrimaryHDU(), fits.ImageHDU(image, name="sci"), fits.ImageHDU(image, name="err")],
    }
    for name, hdus in files.items():
        fits.HDUList(hdus).writeto(tmp_path / name)
    library = build_library([tmp_path, tmp_path / "plain.fits"], include_builtin=False)
    assert len(library) == len(files)
    assert {"cube/PRIMARY-0000", "named/SCI", "zipped/PRIMARY"} < set(library.names)
    assert (library.stamps - library.stamps[0]).abs().max() < 0.05 * library.stamps.max()
    assert len(set(library.splits)) == 1


@pytest.mark.filterwarnings("error")
def test_bad_files_are_named(tmp_path):
    (tmp_path / "empty").mkdir()
    (tmp_path / "text.fits").write_text("not FITS")
    fits.BinTableHDU.from_columns([fits.Column("x", "E", array=[1.0])]).writeto(tmp_path / "table.fits")
    fits.writeto(tmp_path / "star.fits", blob((41, 41), 20, 20, 1.0) + noise((41, 41)))
    fits.writeto(tmp_path / "noise.fits", noise((41, 41)))
    fits.writeto(tmp_path / "blank.fits", np.full((600, 600), np.nan, "f4"))
    fits.writeto(tmp_path / "flat.fits", np.ones((600, 600), "f4"))
    fits.writeto(tmp_path / "axes.fits", np.ones((2, 2, 9, 9)))
    (tmp_path / "short.fits").write_bytes((tmp_path / "star.fits").read_bytes()[:6000])
    fits.writeto(tmp_path / "huge.fits", np.ones((2, 60_000), "u1"))
    causes = {
        "missing.fits": "does not exist",
        "empty": "no FITS files",
        "text.fits": "as FITS",
        "short.fits": "truncated",
        "table.fits": "no image",
        "axes.fits": "4 axes",
        "huge.fits": "at most 25000",
        **dict.fromkeys(["star.fits", "noise.fits", "blank.fits", "flat.fits"], "no usable galaxy"),
    }
    for name, cause in causes.items():
        with pytest.raises(InputError, match=f"{name}.*{cause}"):
            build_library([tmp_path / name])


def test_mosaic_yields_each_clean_galaxy_once(tmp_path):
    shape = (420, 600)
    clean = [(100, 120), (200, 300), (300, 450), (300, 480)]  # Two on the seams of tiles, and a close pair.
    image = 3 + 1e-4 * np.arange(600) + noise(shape) + sum(blob(shape, *at, 5, 0.8) for at in clean)
    image += 20 * blob(shape, 100, 400, 1.5) + blob(shape, 300, 42, 5) + blob(shape, 416, 300, 5)
    image[:, :40], image[:30], image[101, 123] = np.nan, 0, np.nan
    fits.writeto(tmp_path / "field.fits", image.astype("f4"))
    expected = [f"field/PRIMARY-{row:05d}-{column:05d}" for row, column in clean]
    galaxies = galaxies_in(tmp_path / "field.fits")
    assert sorted(galaxy.name for galaxy in galaxies) == expected
    assert_well_formed(np.stack([galaxy.stamp for galaxy in galaxies]))
    tiled = filter(None, map(make_galaxy, mosaic_cutouts("field/PRIMARY-", image[:400], tile=300)))
    assert sorted(galaxy.name for galaxy in tiled) == expected
    assert len(galaxies_in(tmp_path / "field.fits", "stamps")) == 1


def test_only_planes_and_files_of_the_sky_are_read(tmp_path):
    image = blob((61, 61), 30, 30, 5) + noise((61, 61))
    sky = ["SCI", "SCI_BKG", "GAL_12", "VIS_BGSUB"]
    other = ["VAR_POISSON", "VAR_RNOISE", "VARIANCE", "WGT", "AREA", "UNCERT", "VIS_RMS", "SEGMAP", "ERR2", "FLG"]
    units = [fits.ImageHDU(image, name=name) for name in sky + other]
    fits.HDUList([fits.PrimaryHDU(), *units]).writeto(tmp_path / "exp_disc.fits")
    fits.writeto(tmp_path / "field_wht.fits", image)
    (file,) = fits_files(tmp_path)
    assert [cutout.name for cutout in read_cutouts(file)] == [f"exp_disc/{name}" for name in sky]


def test_real_stamps(real_data):
    library = build_library([real_data / "sources"], include_builtin=False)
    assert len(library) >= 285
    assert len(library.indices("test")) >= 50
    assert_well_formed(library.stamps.numpy())

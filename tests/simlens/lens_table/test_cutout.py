"""Planes as pipelines write them, and planes that cannot belong to their image."""

import numpy as np
import pytest
from astropy import nddata
from astropy.io import fits
from scipy import ndimage

from simlens.lens_table import read_lens_table
from simlens.runtime.errors import InputError
from tests.simlens.lens_table.test_lens_table import IMAGE, PSF, SIGMA, STEP, assert_clean, load, save

RADIUS = 0.05 * np.hypot(*(np.indices((100, 100)) - 49.5))
RING = 10 * np.exp(-0.5 * ((RADIUS - 1.2) / 0.08) ** 2)
WHITE = np.random.default_rng(2).standard_normal(RADIUS.shape)
ONES = np.ones(RADIUS.shape)
FLAGGED = IMAGE > 0.28


def save_lens(folder, **planes):
    save(folder / "a.fits", **{"SCI": RING + WHITE, "ERR": None if "WHT" in planes else ONES} | planes)


@pytest.mark.parametrize("name", ["DQ", "FLG"])
def test_flags_join_the_mask(tmp_path, name):
    masked = IMAGE < -0.28
    save(tmp_path / "a.fits", MASK=masked.astype("u1"), **{name: 4096 * FLAGGED.astype("i2")})
    np.testing.assert_array_equal(load(tmp_path).mask[0], masked | FLAGGED)
    np.testing.assert_array_equal(load(tmp_path, dq="None").mask[0], masked)


@pytest.mark.parametrize(
    ("kind", "power"), [(nddata.StdDevUncertainty, 1), (nddata.VarianceUncertainty, 2), (nddata.InverseVariance, -2)]
)
def test_astropys_own_layout(tmp_path, kind, power):
    nddata.CCDData(IMAGE, unit="adu", uncertainty=kind(SIGMA**power), psf=PSF).write(tmp_path / "a.fits")
    assert_clean(load(tmp_path, pixel_scale=0.05))


def test_planes_follow_their_band_or_chip(tmp_path):
    save(tmp_path / "a.fits", ERR=SIGMA * 2, VIS_BGSUB=IMAGE, VIS_RMS=SIGMA, NIR_FLG=FLAGGED.astype("u1"))
    assert_clean(load(tmp_path, file="a.fits[VIS_BGSUB]"))
    chips = [
        fits.ImageHDU(plane, name=name, ver=chip)
        for chip in (1, 2)
        for name, plane in {"SCI": IMAGE, "ERR": SIGMA * 2 / chip, "DQ": FLAGGED * (2 - chip)}.items()
    ]
    fits.HDUList([fits.PrimaryHDU(), *chips, fits.ImageHDU(PSF, name="PSF")]).writeto(tmp_path / "b.fits")
    assert_clean(load(tmp_path, file="b.fits[4]", pixel_scale=0.05))


def test_the_image_is_not_the_psf_that_comes_first(tmp_path):
    save(tmp_path / "a.fits", SCI=None, IMAGE=IMAGE)
    assert_clean(load(tmp_path))


@pytest.mark.parametrize("header", [{"OVERSAMP": 3}, {"CDELT1": STEP / 3, "CDELT2": STEP / 3}])
def test_an_oversampled_psf_is_binned(tmp_path, header):
    save(tmp_path / "a.fits")
    fits.writeto(
        tmp_path / "psf.fits", np.kron(symmetric := PSF + PSF[::-1, ::-1], np.ones((3, 3))), fits.Header(header)
    )
    np.testing.assert_allclose(load(tmp_path, psf="psf.fits").psf[0], symmetric / 14, atol=1e-7)


def test_a_scale_copied_from_the_images_header_is_not_the_psfs(tmp_path):
    save(tmp_path / "a.fits", {"CDELT1": STEP, "CDELT2": STEP, "PIXSCALE": 0.13})
    assert_clean(load(tmp_path))


@pytest.mark.parametrize("sigma", [0.001, 0.2, 3, 150])
def test_a_weight_that_is_no_inverse_variance_is_named(tmp_path, sigma):
    save_lens(tmp_path, WHT=ONES / sigma**2)
    with pytest.raises(InputError, match=r"a.fits\[WHT\].*exposure time"):
        load(tmp_path)


@pytest.mark.parametrize("blur", [0, 0.5, 0.8])
def test_a_true_weight_survives_drizzling(tmp_path, blur):
    save_lens(tmp_path, SCI=RING + ndimage.gaussian_filter(WHITE, blur), WHT=ONES)
    assert (load(tmp_path).noise == 1).all()


@pytest.mark.parametrize("sigma", [0.007, 2200])
def test_a_sigma_in_another_unit_is_named(tmp_path, sigma):
    save_lens(tmp_path, ERR=sigma * ONES)
    with pytest.raises(InputError, match=r"a.fits\[ERR\].*noise_kind"):
        load(tmp_path)


def test_a_model_without_noise_loads(tmp_path):
    save_lens(tmp_path, SCI=RING)
    np.testing.assert_allclose(load(tmp_path).image[0], RING, atol=1e-5)


@pytest.mark.parametrize("name", ["MASK", "DQ"])
@pytest.mark.parametrize("mask", [RADIUS < 2.2, (RADIUS > 0.4) & (RADIUS < 2), RING > 0.5])
def test_a_mask_over_the_lens_is_named(tmp_path, name, mask):
    save_lens(tmp_path, **{name: mask.astype("u1")})
    with pytest.raises(InputError, match=rf"a.fits\[{name}\] hides the lens"):
        load(tmp_path)


@pytest.mark.parametrize("mask", [RADIUS > 1.6, RADIUS < 0.8, (RADIUS < 0.5) | (RADIUS > 1.5)])
def test_a_mask_may_hide_the_sky_and_the_lens_galaxy(tmp_path, mask):
    save_lens(tmp_path, SCI=RING + WHITE + 500 * np.exp(-RADIUS / 0.1), MASK=mask.astype("u1"))
    np.testing.assert_array_equal(load(tmp_path).mask[0], mask)


def test_rubins_detected_bit_excludes_nothing(tmp_path):
    bad = WHITE > 2
    save_lens(tmp_path, MASK=32 * (RING > 0.5) + 8 * bad)
    fits.setval(tmp_path / "a.fits", "HIERARCH MP_DETECTED", value=5, extname="MASK")
    np.testing.assert_array_equal(load(tmp_path).mask[0], bad)


@pytest.mark.parametrize("folder", ["jwst_ring", "euclid_q1", "slacs_wide"])
def test_real_masks_and_rough_noise_maps_pass(real_data, folder):
    assert all(row.load().mask.float().mean() < 0.25 for row in read_lens_table(real_data / folder / "lenses.csv"))

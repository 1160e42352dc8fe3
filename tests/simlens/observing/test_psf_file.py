import numpy as np
import pytest
from astropy.io import fits
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import ndtr

from simlens.observing.psf import checked_psf
from simlens.observing.psf_file import oversampling, resampled_psf
from simlens.runtime.errors import InputError


def gaussian(side, width, down=0.0, across=0.0):
    """Integrated over each pixel, and narrower across, so that a transposed kernel shows."""
    edges = np.arange(side + 1) - side / 2
    return np.outer(np.diff(ndtr((edges - down) / width)), np.diff(ndtr((edges - across) / (0.9 * width))))


def assert_is_gaussian(psf, width, tolerance):
    side = max(psf.shape)
    expected = gaussian(side, width)
    assert psf.sum().item() == pytest.approx(1)
    np.testing.assert_allclose(psf, expected, atol=tolerance * expected.max())


@pytest.mark.parametrize(("factor", "side"), [(3, 45), (3, 46), (4, 60), (4, 61), (2, 30), (2.6, 41), (20, 300)])
def test_binning_conserves_flux(factor, side):
    assert_is_gaussian(resampled_psf(gaussian(side, 0.9 * factor), factor, "test"), 0.9, 1e-3)


@given(st.integers(21, 24), st.integers(-3, 3), st.floats(0.2, 0.8))
def test_any_offset_is_removed(side, whole, fraction):
    to_a_pixel = (side + 1) % 2 / 2
    psf = resampled_psf(gaussian(side, 1.4, to_a_pixel + whole, to_a_pixel + fraction + 1), 1, "test")
    assert_is_gaussian(psf, 1.4, 0.01)


def test_a_shift_by_whole_pixels_is_exact():
    kernel = gaussian(9, 0.8) + np.random.default_rng(0).uniform(0, 1e-3, (9, 9))
    shifted = resampled_psf(np.pad(kernel, [(0, 6), (3, 0)]), 1, "test")
    np.testing.assert_allclose(shifted, kernel / kernel.sum(), rtol=1e-6)


def test_a_centred_psf_with_lopsided_wings_is_untouched():
    kernel = gaussian(21, 0.8, 0.07, -0.07) + 0.1 * gaussian(21, 2, 6, 0)
    assert resampled_psf(kernel, 1.01, "test").equal(checked_psf(kernel, "test"))


def test_a_psf_wrapped_for_an_fft_is_refused():
    with pytest.raises(InputError, match=r"psf\.fits: the PSF peaks at its edge"):
        resampled_psf(np.fft.ifftshift(gaussian(21, 1)), 1, "psf.fits")


@pytest.mark.parametrize(
    ("header", "factor"),
    [
        ({}, None),
        ({"OVERSAMP": 4}, 4),
        ({"OVERSAMP": 4, "DET_SAMP": 2}, 2),
        ({"OVERSAMP": 4, "PIXELSCL": 0.02}, 2.5),
        ({"OVERSAMP": 4, "PIXELSCL": 0.05}, 1),
        ({"PIXSCALE": "0.01"}, 5),
    ],
)
def test_keywords(header, factor):
    assert oversampling(fits.Header(header), 0.05, "test") == factor


@pytest.mark.parametrize(
    "header",
    [{"PIXELSCL": 0}, {"PIXSCALE": 12.5}, {"OVERSAMP": "yes"}, {"OVERSAMP": -2}, {"PIXSCALE": 0.05, "OVERSAMP": 3}],
)
def test_a_senseless_keyword_is_named(header):
    with pytest.raises(InputError, match=rf"psf\.fits: .*{next(iter(header))}"):
        oversampling(fits.Header(header), 0.05, "psf.fits")

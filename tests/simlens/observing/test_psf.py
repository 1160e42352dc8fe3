from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import signal

from simlens import InputError, load_instrument
from simlens.observing.psf import checked_psf, convolve


def test_a_psf_is_normalised_and_neither_flipped_nor_wrapped(device):
    kernel = np.zeros((5, 5))
    kernel[:, 2], kernel[4, 3:] = 1, 1
    image = torch.zeros(2, 9, 12, device=device)
    image[0, 4, 6] = image[1, 0, 0] = 1
    middle, corner = convolve(image, checked_psf(kernel, "test").to(device)).cpu()
    np.testing.assert_allclose(middle[2:7, 4:9], kernel / 7, atol=1e-6)
    assert corner[3:].abs().max() < 1e-6
    assert corner[:, 3:].abs().max() < 1e-6


@given(height=st.integers(1, 20), width=st.integers(1, 20), half=st.integers(0, 12))
def test_convolution_matches_scipy(device, height, width, half):
    random = np.random.default_rng(0)
    image, kernel = random.random((height, width)), random.random((2 * half + 1,) * 2)
    ours = convolve(torch.tensor(image, device=device), torch.tensor(kernel, device=device))
    np.testing.assert_allclose(ours.cpu(), signal.convolve(image, kernel, "same"), atol=1e-9)


@pytest.mark.parametrize(
    ("kernel", "cause"),
    [(np.ones((4, 4)), "even"), (np.full((3, 3), np.nan), "NaN"), (np.zeros((3, 3)), "positive")],
)
def test_bad_psfs_are_refused(kernel, cause):
    with pytest.raises(InputError, match=cause):
        checked_psf(kernel, "test")


def test_the_euclid_psf_has_its_stated_width():
    euclid = load_instrument("euclid_vis")
    profile = replace(euclid, pixel_scale=0.01, psf=replace(euclid.psf, size=61)).kernel[30, 30:].numpy()
    assert 2 * np.interp(-0.5, -profile[:15] / profile[0], np.arange(15) * 0.01) == pytest.approx(0.17, abs=0.008)

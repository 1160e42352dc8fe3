"""Point-spread functions: checking, modelling, distorting and applying them."""

import numpy as np
import torch
from scipy import fft, ndimage, special
from torch import Tensor
from torch.nn import functional

from simlens.runtime.errors import InputError

MAX_PSF_SIZE = 255
_RADIAN = 206264.806


def checked_psf(kernel: np.ndarray, origin: str) -> Tensor:
    """`kernel` as a square, odd-sized float32 tensor that sums to 1. Errors name `origin`."""
    kernel = np.asarray(kernel, dtype=np.float64)
    if kernel.ndim != 2 or max(kernel.shape) > MAX_PSF_SIZE:
        raise InputError(f"{origin}: a PSF is a 2-D image of at most {MAX_PSF_SIZE} pixels a side, not {kernel.shape}.")
    if not np.isfinite(kernel).all() or kernel.sum() <= 0:
        raise InputError(f"{origin}: the PSF must have no NaN or infinite pixel, and a positive sum.")
    if any(side % 2 == 0 for side in kernel.shape):
        raise InputError(
            f"{origin}: the PSF is {kernel.shape[0]}×{kernel.shape[1]} pixels. An even size has no central "
            "pixel and would shift the image: crop or resample it to an odd size about its centre."
        )
    square = np.pad(kernel, [((max(kernel.shape) - side) // 2,) * 2 for side in kernel.shape])
    return torch.from_numpy(square / square.sum()).float()


def telescope_psf(
    pixel_scale: float, diameter: float, obscuration: float, wavelength: float, blur: float, size: int
) -> np.ndarray:
    """The pixel-integrated pattern of an obscured aperture, [size, size].

    `diameter` is in metres, `wavelength` in microns (averaged over ±15%), and `blur` is the FWHM in arcsec
    of a Gaussian that stands for jitter, charge diffusion and resampling.
    """
    fine = 6  # Even, so that no sample falls on the removable singularity at the centre.
    axis = (np.arange(size * fine) - (size * fine - 1) / 2) * pixel_scale / fine
    band = wavelength * 1e-6 * np.linspace(0.85, 1.15, 7)[:, None, None]
    phase = np.pi * diameter * np.hypot(axis, axis[:, None]) / _RADIAN / band
    amplitude = (special.j1(phase) - obscuration * special.j1(obscuration * phase)) / phase / band
    pattern = ndimage.gaussian_filter((amplitude**2).mean(0), blur / 2.3548 / pixel_scale * fine)
    return pattern.reshape(size, fine, size, fine).sum((1, 3))


def distorted(psf: Tensor, distortion: Tensor) -> Tensor:
    """Stretch kernels [B, k, k] by `distortion` [B, 3]: fractional size and two ellipticity components."""
    size, plus, cross = distortion.unbind(-1)
    zero = torch.zeros_like(size)
    inverse = torch.stack([1 - plus, -cross, zero, -cross, 1 + plus, zero], -1) / (1 + size[:, None])
    grid = functional.affine_grid(inverse.view(-1, 2, 3), [len(psf), 1, *psf.shape[1:]], align_corners=False)
    warped = functional.grid_sample(psf[:, None], grid, mode="bicubic", align_corners=False)[:, 0].clamp(min=0)
    return warped / warped.sum((1, 2), keepdim=True)


def convolve(image: Tensor, psf: Tensor) -> Tensor:
    """Convolve [..., H, W] with odd kernels [..., k, k]. Light that leaves the frame is lost."""
    height, width = image.shape[-2:]
    half = psf.shape[-1] // 2
    shape = [fft.next_fast_len(max(side, half + 1) + half, real=True) for side in (height, width)]
    blurred = torch.fft.irfft2(torch.fft.rfft2(image, shape) * torch.fft.rfft2(psf, shape), shape)
    return blurred[..., half : half + height, half : half + width]

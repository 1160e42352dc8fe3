"""Cross-correlate images over every rotation and flip at once, through their angular harmonics."""

import numpy as np
from scipy import fft, ndimage

ANGLES = 72
HARMONICS = 18
_ANGLE = 2 * np.pi * np.arange(ANGLES) / ANGLES


def harmonics(image: np.ndarray, radii: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Fourier coefficients [offset, harmonic, ring] on evenly spaced rings, weighted by their area.

    Each of `offsets` [n, 2] moves the rings' centre from that of the square image, in pixels.
    """
    rings = np.stack([np.sin(_ANGLE), np.cos(_ANGLE)])[:, None, :, None] * radii
    points = (len(image) - 1) / 2 + offsets.T[:, :, None, None] + rings
    samples = ndimage.map_coordinates(image, points, order=1) * np.sqrt(radii)
    return fft.rfft(samples, axis=1)[:, :HARMONICS].astype(np.complex64)


def normalised(coefficients: np.ndarray) -> np.ndarray:
    """Drop the circular part, which any two galaxies share, and scale the rest to unit power."""
    coefficients = coefficients * (np.arange(HARMONICS) > 0)[:, None]
    return coefficients / np.maximum(np.linalg.norm(coefficients, axis=(-2, -1), keepdims=True), 1e-20)


def correlate(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The correlation [n, m, flip, angle] of normalised coefficients [n, ...] and [m, ...]."""
    left, right = first.transpose(1, 0, 2), second.transpose(1, 2, 0)
    products = np.stack([left @ right.conj(), left @ right], axis=-1).reshape(HARMONICS, -1)
    phase = np.arange(HARMONICS)[:, None] * _ANGLE
    waves = np.concatenate([np.cos(phase), -np.sin(phase)]).astype(np.float32)
    correlation = np.concatenate([products.real, products.imag]).T @ waves
    return correlation.reshape(len(first), len(second), 2, ANGLES)

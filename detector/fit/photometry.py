"""The total light of a lens galaxy, and its size."""

import numpy as np
from scipy import optimize, special

from detector.prepare.foreground import Foreground

_INDICES = (0.5, 6.0)


def galaxy_photometry(foreground: Foreground, pixel_scale: float) -> tuple[float, float]:
    """Its flux in the image's units, and the radius in arcsec of the circle that holds half of that.

    A cutout cannot tell a galaxy's outskirts from the sky. So both are fitted to the model's mean on circles as a
    Sérsic profile and a level, and that profile stands for the galaxy beyond the last circle.
    """
    light = foreground.gaussians
    last = min(foreground.sky.shape) / 2 - abs(foreground.centre).max()
    if foreground.sign != 1 or not len(light) or last * pixel_scale < 0.5:
        return np.nan, np.nan
    radii = np.geomspace(0.05, last, 80)
    places = complex(*foreground.centre) + radii[:, None] * np.exp(1j * (np.arange(24) + 0.5) * np.pi / 24)
    profile = light.at(places.real.ravel(), places.imag.ravel()).sum(0).reshape(places.shape).mean(1).astype(float)
    sky, used = float(foreground.sky.mean()), radii > max(2, 0.15 / pixel_scale)

    def sersic(values: np.ndarray, radius: np.ndarray) -> np.ndarray:
        level, log_radius, index = values[:3]
        return np.exp(level - special.gammaincinv(2 * index, 0.5) * ((radius / np.exp(log_radius)) ** (1 / index) - 1))

    def misfit(values: np.ndarray) -> np.ndarray:
        errors = 0.05 * profile[used] + 1 / radii[used]
        gaps = (sersic(values, radii[used]) + values[3] - profile[used] - sky) / errors
        return np.append(gaps, [values[2] - 4, np.arcsinh(values[3] / 0.05)])

    start = np.log(np.interp(last / 3, radii, profile) + 1e-3), np.log(last / 3), 4, sky
    bounds = [-np.inf, 0, _INDICES[0], -np.inf], [np.inf, np.log(3 * last), _INDICES[1], np.inf]
    fitted = optimize.least_squares(misfit, start, bounds=bounds, max_nfev=40, ftol=1e-4).x
    beyond = np.geomspace(last, 300 * last, 100)[1:]
    radii, profile = np.append(radii, beyond), np.append(profile + sky - fitted[3], sersic(fitted, beyond))
    rings = 2 * np.pi * radii**2 * profile
    growth = np.cumsum((rings[1:] + rings[:-1]) / 2 * np.diff(np.log(radii)))
    return float(growth[-1]), float(np.interp(growth[-1] / 2, np.maximum.accumulate(growth), radii[1:])) * pixel_scale

"""A model as lenstronomy's keywords. Its `ra` and `dec` are the x and y of the lens's frame."""

import json
import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from detector.fit.result import MassFit
from detector.modelling.band import BandModel
from simlens.runtime.storage import atomic

FORMAT_VERSION = 1
_NODES = 96
"""Along each axis of the grid on which lenstronomy interpolates the deflection that it has no profile for."""


def lenstronomy_keywords(mass: MassFit, bands: Sequence[BandModel]) -> list[dict[str, Any]]:
    """For each band, what `LensModel.to_lenstronomy` gives."""
    flattening, twice = (1 - mass.axis_ratio) / (1 + mass.axis_ratio), 2 * mass.position_angle
    shape = {"e1": flattening * math.cos(twice), "e2": flattening * math.sin(twice)}
    profiles: list[tuple[str, dict[str, Any]]] = [
        ("EPL", {"theta_E": mass.einstein_radius, "gamma": mass.slope, **shape, **_centre(mass.x, mass.y)}),
        ("SHEAR", {"gamma1": mass.shear_1, "gamma2": mass.shear_2, "ra_0": 0.0, "dec_0": 0.0}),
        *(("SIS", {"theta_E": radius, **_centre(x, y)}) for radius, x, y in mass.companions.tolist()),
    ]
    if mass.multipole_amplitude.any() or mass.ripples.any():
        profiles.append(("INTERPOL", _remainder(mass, bands)))
    names = {"lens_model_list": [name for name, _ in profiles], "source_light_model_list": ["INTERPOL"]}
    lens = {"kwargs_model": names, "kwargs_lens": [keywords for _, keywords in profiles]}
    return [lens | _light(band) for band in bands]


def write_lenstronomy(path: str | Path, mass: MassFit, bands: Sequence[BandModel]) -> None:
    """An .npz file whose `keywords` are a JSON list of every band's. In it, {"array": NAME} stands for an array."""
    arrays: dict[str, Any] = {}

    def reference(value: np.ndarray | np.generic) -> Any:
        if isinstance(value, np.generic):
            return value.item()
        name = next((name for name, stored in arrays.items() if stored is value), f"array_{len(arrays)}")
        arrays[name] = value
        return {"array": name}

    text = json.dumps(lenstronomy_keywords(mass, bands), default=reference)
    with atomic(path) as scratch, scratch.open("wb") as file:
        np.savez(file, allow_pickle=False, keywords=text, format_version=FORMAT_VERSION, **arrays)


def _centre(x: float, y: float) -> dict[str, float]:
    return {"center_x": float(x), "center_y": float(y)}


def _remainder(mass: MassFit, bands: Sequence[BandModel]) -> dict[str, np.ndarray]:
    """The deflection of multipoles and ripples. It bends most near the centre, so the nodes crowd there."""
    reach = 0.0
    for band in bands:
        (height, width), margin = band.data.shape, band.observation.psf.shape[-1] / 2 * band.pixel_scale
        corners = band.to_frame @ np.array([[0, width, 0, width], [0, 0, height, height], [1] * 4])
        reach = max(reach, np.abs(corners - [[mass.x], [mass.y]]).max() + margin)
    core = mass.einstein_radius / 2
    offsets = core * np.sinh(np.linspace(-1, 1, _NODES) * math.asinh(reach / core))
    x, y = mass.x + offsets, mass.y + offsets
    native = replace(mass, multipole_amplitude=0 * mass.multipole_amplitude, ripples=0 * mass.ripples)
    across, up = mass.deflection(*np.meshgrid(x, y)) - native.deflection(*np.meshgrid(x, y))
    return {"grid_interp_x": x, "grid_interp_y": y, "f_x": across, "f_y": up}


def _light(band: BandModel) -> dict[str, Any]:
    source = {"image": band.source / float(band.source_pixel_scale) ** 2, "amp": 1.0, "phi_G": 0.0}
    source |= {"scale": band.source_pixel_scale, **_centre(*band.source_centre)}
    # lenstronomy supersamples only square images, so masked pixels make up the shorter side.
    padding = [(0, max(band.data.shape) - side) for side in band.data.shape]
    return {
        "kwargs_source": [source],
        "kwargs_data": {
            "image_data": np.pad(band.data.astype(float) - band.galaxy - band.foreground, padding),
            "noise_map": np.pad(band.noise.astype(float), padding, "edge"),
            "ra_at_xy_0": float(band.to_frame[0, 2]),
            "dec_at_xy_0": float(band.to_frame[1, 2]),
            "transform_pix2angle": band.to_frame[:, :2].astype(float),
        },
        "kwargs_psf": {"psf_type": "PIXEL", "kernel_point_source": band.observation.psf[0].double().numpy()},
        "kwargs_numerics": {"supersampling_factor": band.supersampling, "convolution_type": "fft"},
        "likelihood_mask": np.pad(~band.mask, padding),
    }

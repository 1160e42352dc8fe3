"""The time to model a real lens: lenstronomy beside `sl.model_lenses`, each on one thread.

Both fit three clean, bright SLACS lenses without being told an Einstein radius. SIMLENS_DATA names the folder that
holds slacs_wide/. Run each half with OMP_NUM_THREADS=1. The ratio of times is that of the CPU seconds.

lenstronomy   A power law with shear, two Sérsic profiles for the galaxy, and a Sérsic profile with shapelets for the
              source, fitted by particle swarms in stages. It is given a circular mask, and the time includes no
              sampling for errors. A lens that is already in the table is skipped.
simlens       The defaults, with no mask. The time includes reading the files, and the errors.
"""

import argparse
import os
import time
from pathlib import Path

import numpy as np
from records import FOLDER, record

import simlens as sl
from simlens.runtime.tables import read_table

TABLE = Path(os.environ["SIMLENS_DATA"], "slacs_wide", "lenses.csv")
MASK_RADII = {"J0252+0039": 1.8, "J0946+1006": 1.9, "J1205+4910": 2.0}
"""Arcsec: beyond the arcs, and short of neighbours and of J0946+1006's second ring."""
SHAPELET_ORDER = 6
MOST_ROUNDS = 6
CONVERGED = 0.002, 0.01
"""The last swarm is repeated until it changes θ_E and χ² by less than these shares."""


def parameters(*profiles):
    """lenstronomy's five lists, from a (start, spread, lowest, highest) or a fixed value for each parameter."""
    free = [{name: value for name, value in one.items() if isinstance(value, tuple)} for one in profiles]
    fixed = [{name: value for name, value in one.items() if not isinstance(value, tuple)} for one in profiles]
    start, spread, lowest, highest = ([{name: v[i] for name, v in one.items()} for one in free] for i in range(4))
    return [[one | other for one, other in zip(start, fixed, strict=True)], spread, fixed, lowest, highest]


def fitting_sequence(row):
    from lenstronomy.Workflow.fitting_sequence import FittingSequence

    whole, radius = row.load(), MASK_RADII[row.name]
    scale = float(whole.pixel_scale)
    observed = whole.cropped(2 * round(radius / scale) + 7)
    image, noise, psf, bad = (getattr(observed, name)[0].numpy() for name in ("image", "noise", "psf", "mask"))
    axis = (np.arange(len(image)) - (len(image) - 1) / 2) * scale
    data = {"image_data": image.astype(float), "noise_map": noise.astype(float)}
    data |= {"ra_at_xy_0": axis[0], "dec_at_xy_0": axis[0], "transform_pix2angle": scale * np.eye(2)}
    band = [data, {"psf_type": "PIXEL", "kernel_point_source": psf.astype(float)}, {"supersampling_factor": 1}]

    shape = dict.fromkeys(["e1", "e2"], (0, 0.1, -0.5, 0.5))
    middle, behind = (dict.fromkeys(["center_x", "center_y"], (0, size, -5 * size, 5 * size)) for size in (0.05, 0.2))
    shear = dict.fromkeys(["gamma1", "gamma2"], (0, 0.05, -0.3, 0.3)) | {"ra_0": 0, "dec_0": 0}
    return FittingSequence(
        {"multi_band_list": [band], "multi_band_type": "single-band"},
        {
            "lens_model_list": ["EPL_NUMBA", "SHEAR"],
            "lens_light_model_list": ["SERSIC_ELLIPSE"] * 2,
            "source_light_model_list": ["SERSIC_ELLIPSE", "SHAPELETS"],
        },
        {
            "joint_lens_light_with_lens_light": [[0, 1, ["center_x", "center_y"]]],
            "joint_source_with_source": [[0, 1, ["center_x", "center_y"]]],
        },
        {"image_likelihood_mask_list": [((np.hypot(axis, axis[:, None]) < radius) & ~bad).astype(float)]},
        {
            "lens_model": parameters(
                {"theta_E": (1.2, 0.3, 0.5, radius), "gamma": (2, 0.15, 1.5, 2.6)} | shape | middle, shear
            ),
            "lens_light_model": parameters(
                {"R_sersic": (0.4, 0.2, 0.05, 2), "n_sersic": (3, 1, 0.5, 6)} | shape | middle,
                {"R_sersic": (1.5, 0.5, 0.3, 6), "n_sersic": (1.5, 0.5, 0.5, 6)} | shape | middle,
            ),
            "source_model": parameters(
                {"R_sersic": (0.15, 0.1, 0.02, 1), "n_sersic": (1, 0.5, 0.5, 4)} | shape | behind,
                {"beta": (0.08, 0.05, 0.02, 0.4), "n_max": 0} | behind,
            ),
        },
        verbose=False,
    )


def swarm(spread, particles, iterations):
    return ["PSO", {"sigma_scale": spread, "n_particles": particles, "n_iterations": iterations}]


def by_lenstronomy(row):
    np.random.seed(0)  # noqa: NPY002  Its swarms draw from the global generator.
    fit = fitting_sequence(row)
    shape, place = ["R_sersic", "n_sersic", "e1", "e2"], ["center_x", "center_y"]
    galaxy, slope, beta = [[0, shape + place], [1, shape]], [[0, ["gamma"]]], [[1, ["beta"]]]
    fit.fit_sequence(
        [
            ["update_settings", {"lens_add_fixed": slope, "source_add_fixed": beta}],
            swarm(1, 50, 100),  # An isothermal lens and a plain source, to find the galaxy.
            ["update_settings", {"lens_light_add_fixed": galaxy}],
            swarm(1, 50, 100),  # The lens and the source again, under that galaxy.
            ["update_settings", {"lens_light_remove_fixed": galaxy}],
            swarm(0.2, 40, 100),
            ["update_settings", {"lens_remove_fixed": slope, "source_remove_fixed": beta}],
            ["update_settings", {"source_add_fixed": [[1, ["n_max"], [SHAPELET_ORDER]]]}],
        ]
    )
    history, converged = [], False
    while not converged and len(history) < MOST_ROUNDS:
        fit.fit_sequence([swarm(0.1 if history else 0.3, 30, 80)])
        mass = fit.best_fit()["kwargs_lens"][0]
        history.append((mass["theta_E"], -2 * fit.best_fit_likelihood() / fit.likelihood_class.num_data))
        converged = len(history) > 1 and (np.abs(np.divide(*history[-2:]) - 1) < CONVERGED).all()
    return mass["theta_E"], mass["gamma"], history[-1][1], "converged" if converged else "not_converged"


def by_simlens(row):
    (model,) = sl.model_lenses([row], device="cpu")
    return model.mass.einstein_radius, model.mass.slope, model.bands[0].chi_squared_per_cell, model.status


def finished():
    path = FOLDER / "modelling_peer.csv"
    return {(row.text("name"), row.text("code")) for row in read_table(path, [])} if path.exists() else set()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("code", choices=["lenstronomy", "simlens"])
    code = parser.parse_args().code
    rows = [row for row in sl.read_lens_table(TABLE) if row.name in MASK_RADII]
    published = {row.text("name"): row.number("published_radius") for row in read_table(TABLE, [])}
    # Neither code is charged for its imports or for compiling.
    if code == "simlens":
        by_simlens(rows[0])
    else:
        fitting_sequence(rows[0]).fit_sequence([swarm(1, 4, 1)])
        rows = [row for row in rows if (row.name, code) not in finished()]
    for row in rows:
        cpu, wall = time.process_time(), time.perf_counter()
        radius, slope, chi_squared, status = (by_simlens if code == "simlens" else by_lenstronomy)(row)
        cpu, wall = time.process_time() - cpu, time.perf_counter() - wall
        values = {"cpu_seconds": round(cpu, 2), "wall_seconds": round(wall, 2), "status": status}
        values |= {"einstein_radius": round(radius, 3), "published_radius": published[row.name]}
        values |= {"slope": round(slope, 2), "reduced_chi_squared": round(chi_squared, 2)}
        record("modelling_peer", {"name": row.name, "code": code}, values)

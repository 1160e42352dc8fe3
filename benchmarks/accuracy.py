"""The fast subhalo path against the float64 direct sum: Σ(Δ/σ)² over whole images at S/N 300.

The direct sum is compiled with numba here, and skips rays that land far from the source, because
`Renderer(exact=True)` would take an hour. The first image of each case checks that the two agree.
"""

import argparse
import math
from pathlib import Path

import numba
import numpy as np
import torch
from tqdm import trange

from simlens.lensing import ray_tracing
from simlens.lensing.halo_field import AngularHaloes, fast_deflection
from simlens.mocks.generator import MockGenerator
from simlens.observing.psf import convolve
from simlens.observing.render import Renderer
from simlens.runtime.tables import write_table

MASS_AT_R_MAX = math.log(3.1625815870646) - 2.1625815870646 / 3.1625815870646


@numba.njit(error_model="numpy")
def nfw_sum(x, y, halo_x, halo_y, strength, scale):
    total = np.zeros((2, len(x)))
    for i in range(len(x)):
        for j in range(len(halo_x)):
            dx, dy = x[i] - halo_x[j], y[i] - halo_y[j]
            squared = dx * dx + dy * dy
            u = math.sqrt(squared) / scale[j]
            root = math.sqrt(abs(1 - u * u))
            shape = math.log(u / 2) + (math.atan(root) if u > 1 else math.log((1 + root) / u)) / root
            pull = strength[j] * shape / MASS_AT_R_MAX / squared
            total[0, i] += pull * dx
            total[1, i] += pull * dy
    return total


def direct_image(scene, renderer):
    grid, plan = renderer.grid, ray_tracing.Plan.of(scene, exact=True)
    scene = scene.to("cpu", torch.float64)
    brightness = ray_tracing.source_brightness(scene.source, grid)
    smooth = ray_tracing.trace_smooth(scene.lens, grid, plan)
    haloes = AngularHaloes.of(scene.subhaloes, scene.geometry)
    rays = smooth - fast_deflection(haloes.to("cpu", torch.float32), grid, plan.reach)
    corner = scene.source.stamp_scale * brightness.shape[-1] / math.sqrt(2) + 0.02
    near = torch.hypot(rays[0, 0] - scene.source.x, rays[0, 1] - scene.source.y) < corner
    x, y = torch.meshgrid(*grid.axes(scene.lens.x), indexing="xy")
    columns = x[near], y[near], haloes.x[0], haloes.y[0], haloes.strength[0], haloes.scale[0]
    exact = torch.from_numpy(nfw_sum(*(column.numpy() for column in columns)))
    rays[..., near] = smooth[..., near] - exact
    return convolve(grid.pixelate(ray_tracing.lensed_light(brightness, scene.source, rays)), renderer.psf.double())


def measure(relation, factor, populations, seed):
    generator = MockGenerator(
        device="cpu",
        dark_matter="paper",
        seed=seed,
        lens_light="none",
        haloes={"relation": relation, "concentration_factor": factor},
        population={"signal_to_noise": (300, 300)},
    )
    errors = []
    for i in trange(populations, desc=f"{relation} × {factor}"):
        scene = generator([i]).scene
        reference = direct_image(scene, generator.renderer)
        if i == 0:
            exact = Renderer(generator.instrument, "cpu", exact=True).image(scene)
            torch.testing.assert_close(reference, exact, rtol=0, atol=1e-6 * float(exact.max()))
        difference = generator.renderer.image(scene) - reference
        errors.append(float((difference**2 / generator.instrument.variance(reference)).sum()))
    return {
        "relation": relation,
        "concentration_factor": factor,
        "populations": populations,
        "median": f"{np.median(errors):.2g}",
        "maximum": f"{max(errors):.2g}",
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--populations", type=int, default=200)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--out", type=Path, default=Path(__file__).parent / "results" / "accuracy.csv")
    options = parser.parse_args()
    rows = [
        measure(relation, factor, options.populations, options.seed)
        for relation in ("oriordan2023", "moline2023")
        for factor in (1, 3)
    ]
    write_table(options.out, list(rows[0]), rows)
    print(options.out.read_text())

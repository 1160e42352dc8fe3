"""PyAutoLens's side of evidence_speed.py: reads lens.npz, and writes the seconds of each CPU mode to times.json."""

import json
import time
from pathlib import Path

import autolens as al
import jax
import numpy as np

stored = np.load("lens.npz")
radius, slope, x, y = stored["lens"].tolist()
image, noise, used = (
    np.pad(stored[name][::-1], 32, "edge" if name == "noise" else "constant") for name in ("image", "noise", "used")
)
mask, nodes = al.Mask2D(~used, pixel_scales=0.05), int(stored["nodes"])
image, noise, psf = (al.Array2D.no_mask(values.astype(float), 0.05) for values in (image, noise, stored["psf"][::-1]))
dataset = al.Imaging(image, noise, al.Convolver(psf)).apply_mask(mask)
dataset = dataset.apply_over_sampling(over_sample_size_lp=1, over_sample_size_pixelization=2)
grid = np.asarray(dataset.grids.lp.array)
points = al.Grid2DIrregular(grid[np.random.default_rng(0).choice(len(grid), nodes, replace=False)])
settings = al.Settings(use_positive_only_solver=False, use_border_relocator=False)


def evidence(data, xp, einstein_radius):
    mass = al.mp.PowerLaw(centre=(y, x), ell_comps=(0.02, 0.03), einstein_radius=einstein_radius, slope=slope)
    lens = al.Galaxy(0.222, mass=mass, shear=al.mp.ExternalShear(0.0, 0.08))
    source = al.Galaxy(0.609, pixelization=al.Pixelization(al.mesh.Delaunay(nodes), al.reg.ConstantSplit(1.0)))
    images = al.AdaptImages(galaxy_image_plane_mesh_grid_dict={source: points})
    return al.FitImaging(data, al.Tracer([lens, source]), adapt_images=images, settings=settings, xp=xp).figure_of_merit


def seconds(function):
    times = []
    for turn in range(6):
        begun = time.perf_counter()
        assert np.isfinite(float(function(radius + 1e-3 * turn)))
        times.append(time.perf_counter() - begun)
    return float(np.median(times[1:]))


by_numba, by_jax = dataset.apply_sparse_operator_cpu(), dataset.apply_sparse_operator()
modes = {
    "numba_sparse": lambda value: evidence(by_numba, np, value),
    "jax_dense": jax.jit(lambda value: evidence(dataset, jax.numpy, value)),
    "jax_sparse": jax.jit(lambda value: evidence(by_jax, jax.numpy, value)),
}
Path("times.json").write_text(
    json.dumps({"version": al.__version__} | {name: seconds(mode) for name, mode in modes.items()})
)

"""Mocks that resemble the SLACS lenses of slacs_wide/ in all that can be known of them without a lens model.

`slacs_like(count, seed)` makes them. Run as a script, this compares them with the real lenses that you name, by the
same measurements of both. SIMLENS_DATA names the folder with slacs_wide/.
"""

import argparse
import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from scipy import ndimage, optimize, stats

import simlens as sl
from simlens.lens_table import read_lens_table
from simlens.lensing.grid import Grid
from simlens.lensing.sersic import Sersics
from simlens.observing.psf import convolve, telescope_psf
from simlens.runtime.seeds import Stream
from simlens.runtime.tables import read_table

ZERO_POINT = 25.93


def stated_psf():
    """As the real lenses' PSFs do, it has 20% of the light in one pixel, 62% in nine, and 86% within three pixels."""
    core, axis = telescope_psf(0.05, 2.4, 0.33, 0.8, 0.04, 15), np.arange(-7, 8)
    halo = np.exp(-(axis**2 + axis[:, None] ** 2) / (2 * 2.0**2))
    return 0.8 * core / core.sum() + 0.2 * halo / halo.sum()


SLACS = {
    "conditions": "real",
    # A whole orbit. The shallow lenses have a single exposure of a fifth of that.
    "instrument": {
        "pixel_scale": 0.05,
        "size": 201,
        "exposure": 2080,
        "zero_point": ZERO_POINT,
        "sky": 21.7,
        "read_noise": 9,
        "psf": stated_psf().tolist(),
    },
    # These PSFs allow for the resampling, so they are nearer to the truth than plain Tiny Tim models are.
    "troubles": {"shallow": 10 / 24, "psf_size": (0, 0.2), "noise_scatter": (0.66, 0.70), "cosmic_rays": 0},
    # These are assumed, as only a lens model could tell them.
    "population": {
        "model": "wide",
        "axis_ratio": (0.55, 0.95),
        "slope": (1.8, 2.3),
        "shear": (0, 0.08),
        "centre_offset": (0, 0.02),
        "source_offset": (0, 0.4),
        "source_radius": (0.08, 0.5),
    },
}
"""The keys that differ from `conditions=real`, whose sizes are all in conf/conditions/real.yaml."""

MEAN = np.array([-1.83, -0.96, 0.2, 16.43, 0.78])
SCATTER = np.array([0.44, 0.47, 0.24, 0.78, 0.39])
CORRELATION = np.array(
    [
        [1.0, 0.03, 0.18, 0.74, -0.09],
        [0.03, 1.0, 0.33, 0.09, 0.05],
        [0.18, 0.33, 1.0, -0.32, 0.53],
        [0.74, 0.09, -0.32, 1.0, -0.65],
        [-0.09, 0.05, 0.53, -0.65, 1.0],
    ]
)
"""Of ln z_l, ln (z_s − z_l), ln θ_E, the magnitude and ln R_e of 24 lenses, with de Vaucouleurs's law for the light."""
ARCS = 150, 0.65
"""The median total S/N of the arcs in a whole orbit, and its scatter in ln, set so that `arc_residual` agrees."""


class SlacsGenerator(sl.MockGenerator):
    """Redshifts, Einstein radii and lens galaxies come from a normal law, cut at 2σ along each of its axes."""

    def draw_lenses(self, index):
        scene, _ = super().draw_lenses(index)
        uniform = np.array([np.random.default_rng(self.key(Stream.LENS, i, 1)).random(6) for i in index])
        normal = stats.truncnorm.ppf(uniform, -2, 2) / stats.truncnorm.std(-2, 2)
        drawn = MEAN + SCATTER * (normal[:, :5] @ np.linalg.cholesky(CORRELATION).T)
        z_lens, gap, radius, _, size = np.exp(drawn.T)
        lens, source, radius = scene.lens, scene.source, torch.from_numpy(radius)
        stretch = radius / lens.einstein_radius
        scene = replace(
            scene,
            lens=replace(lens, einstein_radius=radius),
            source=replace(source, x=lens.x.lerp(source.x, stretch), y=lens.y.lerp(source.y, stretch)),
            geometry=self.distances.geometry(z_lens, z_lens + gap),
            light=sl.LensLight.of(10 ** (0.4 * (self.instrument.zero_point - drawn[:, 3])), size),
        )
        flaws = self._with_troubles(scene, index).flaws
        in_an_orbit = torch.from_numpy(ARCS[0] * np.exp(ARCS[1] * normal[:, 5]))
        return scene, in_an_orbit if flaws is None else in_an_orbit * flaws.depth.sqrt()


def slacs_like(count, seed, **keys):
    """`count` mocks of the test split, or those with these indices. `keys` are `MockGenerator`'s, and win over ours."""
    groups = {key: SLACS[key] | value for key, value in keys.items() if key in SLACS and isinstance(value, dict)}
    return SlacsGenerator(seed=seed, **SLACS | keys | groups)(count)


def fitted_galaxy(observation, free_index=True):
    """One image's best Sérsic galaxy: its magnitude, its half-light radius, and the image less it and the sky."""
    image, weight = observation.image[0].double(), (~observation.mask / observation.noise)[0].double()
    grid, psf = Grid(*image.shape, float(observation.pixel_scale), 1), observation.psf[0].double()

    def residual(values):
        log_flux, log_radius, index, plus, cross, x, y, sky = values
        shape = complex(plus, cross)
        ratio, angle = np.exp(-abs(shape)), np.angle(shape) / 2
        columns = np.exp(log_flux), np.exp(log_radius), index if free_index else 4, ratio, angle, 0, x, y
        light = Sersics(*torch.tensor(columns).view(-1, 1, 1)).image(grid)
        return image - convolve(light, psf)[0] - sky

    start = [np.log(float(image.sum())), 0.5, 4, 0.05, 0.05, 0.01, 0.01, 0]
    limits = [0, -2, 0.5, -2, -2, -1, -1, -1], [15, 2.3, 9, 2, 2, 1, 1, 1]
    best = optimize.least_squares(
        lambda values: (residual(values) * weight).flatten()[::2].numpy(),
        start,
        bounds=limits,
        x_scale=[0.2, 0.2, 0.5, 0.1, 0.1, 0.01, 0.01, 0.002],
        loss="soft_l1",
        max_nfev=12,
    ).x
    return ZERO_POINT - 2.5 * best[0] / np.log(10), np.exp(best[1]), residual(best).numpy()


def measured(observation, einstein_radius):
    """What one image shows without a lens model, and its residual from a Sérsic galaxy in units of the noise."""
    noise, usable = observation.noise[0].numpy(), ~observation.mask[0].numpy()
    residual = fitted_galaxy(observation)[2]
    radius = np.hypot(*np.indices(noise.shape) - (len(noise) - 1) / 2) * float(observation.pixel_scale)
    # Masked pixels hold no data, so their light is taken to be the fitted galaxy's.
    light = observation.image[0].numpy() - residual * ~usable
    pulls = residual / noise * usable
    fine = pulls - ndimage.median_filter(pulls, 11)
    blank = usable & (radius > 3.5) & (abs(fine) < 3.5)
    pairs, ring = blank[1:] & blank[:-1], usable & (abs(radius / einstein_radius - 1) < 0.4)
    order = np.argsort(-ndimage.gaussian_filter(pulls, 1.5)[ring])
    values = {
        "z_lens": float(observation.z_lens),
        "z_source": float(observation.z_source),
        "einstein_radius": einstein_radius,
        "magnitude_3": ZERO_POINT - 2.5 * np.log10(light[radius < 3].sum()),
        "light_1_over_3": light[radius < 1].sum() / light[radius < 3].sum(),
        "noise": np.median(noise[blank]),
        "noise_scatter": fine[blank].std(),
        "noise_correlation": np.corrcoef(fine[1:][pairs], fine[:-1][pairs])[0, 1],
        "arc_residual": (residual[ring][order].cumsum() / np.sqrt((noise[ring][order] ** 2).cumsum())).max(),
        "residual_rms": pulls[usable & (radius < 3)].std(),
    }
    return values, pulls


def real_lenses(names):
    """The observation and the published Einstein radius of each of these lenses."""
    table = Path(os.environ["SIMLENS_DATA"], "slacs_wide", "lenses.csv")
    radii = {row.text("name"): float(row.text("published_radius")) for row in read_table(table, [])}
    return [(row.load(), radii[row.name]) for row in read_lens_table(table) if row.name in names]


def picture(observations, residuals, path):
    """Each image, beside the middle of its residual."""
    from matplotlib.figure import Figure

    rows = -(-len(residuals) // 4)
    figure = Figure(figsize=(16, 2 * rows), layout="constrained")
    panels = figure.subplots(rows, 8, subplot_kw={"xticks": [], "yticks": []}).reshape(-1, 2)
    for (left, right), observation, residual in zip(panels, observations, residuals, strict=False):
        left.imshow(np.arcsinh(observation.image[0].numpy() / 0.02), origin="lower", cmap="magma", vmin=-0.5, vmax=6)
        right.imshow(residual[40:-40, 40:-40], origin="lower", cmap="RdBu_r", vmin=-8, vmax=8)
    figure.savefig(path, dpi=100)


def compare(names, count, seed, figures):
    """Print each measurement's 16th, 50th and 84th percentiles, and the p-value of a Kolmogorov–Smirnov test."""
    mocks = slacs_like(count, seed, device="cpu")
    simulated = list(zip(mocks.observation.split(1), mocks.scene.lens.einstein_radius.tolist(), strict=True))
    tables = []
    for label, lenses in ("real", real_lenses(names)), ("mock", simulated):
        values, residuals = zip(*(measured(*lens) for lens in lenses), strict=True)
        tables.append({key: [row[key] for row in values] for key in values[0]})
        if figures:
            picture([lens[0] for lens in lenses], residuals[:24], figures / f"{label}.png")
    print(f"{'':18}{f'{len(tables[0]["noise"])} real lenses':28}{f'{count} mocks':28}p")
    for key in tables[0]:
        cells = (", ".join(f"{one:.3g}" for one in np.percentile(table[key], [16, 50, 84])) for table in tables)
        chance = stats.ks_2samp(*(table[key] for table in tables)).pvalue
        print(f"{key:18}{''.join(f'{cell:28}' for cell in cells)}{chance:.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="+", help="lenses of slacs_wide/")
    parser.add_argument("--count", type=int, default=96)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--figures", type=Path, help="a folder for a gallery of each")
    options = parser.parse_args()
    compare(options.names, options.count, options.seed, options.figures)

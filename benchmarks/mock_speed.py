"""Whole mock images per second, beside the peers, on the same scenes and cores.

Every code renders the same lenses, NFW haloes and source stamps with 2× supersampling, PSF and noise. A first
call, timed apart, absorbs compilation. Each figure is then the best of the calls that fit in `--seconds`.
A peer that needs over `--budget` seconds for a batch gets a smaller one, which the table records.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from peers import PEERS, PeerScene

from simlens import MassFunction, MockGenerator, Subhaloes
from simlens.lensing.halo_field import AngularHaloes
from simlens.lensing.ray_tracing import source_brightness
from simlens.runtime.tables import write_table


def make_scenes(generator, batch, haloes):
    """Benchmark-like lenses with exactly `haloes` CDM subhaloes each, within 2θ_E."""
    scene, random, function = generator(batch).scene, np.random.default_rng(0), MassFunction()
    scene = replace(scene, source=replace(scene.source, angle=0 * scene.source.angle, parity=scene.source.parity.abs()))
    mass = 10 ** function.log_mass_at(function.above() * random.random((batch, haloes)))
    place = 2 * scene.lens.einstein_radius.numpy()[:, None] * np.sqrt(random.random(mass.shape))
    place = place * np.exp(2j * np.pi * random.random(mass.shape))
    return scene.with_subhaloes(Subhaloes.of(mass, place.real, place.imag))


def for_peers(scene, instrument):
    haloes, grid = AngularHaloes.of(scene.subhaloes, scene.geometry), instrument.grid
    alpha = haloes.strength / haloes.scale * haloes.profile.projected_mass(torch.ones(1, dtype=torch.float64))
    stamps = source_brightness(scene.to("cpu", torch.float64).source, grid) * grid.supersampling**2
    names = "einstein_radius", "slope", "axis_ratio", "position_angle", "x", "y", "shear_1", "shear_2"
    return [
        PeerScene(
            **{name: float(getattr(scene.lens, name)[i]) for name in names},
            halo_x=haloes.x[i].numpy(),
            halo_y=haloes.y[i].numpy(),
            scale_radius=haloes.scale[i].numpy(),
            alpha_rs=alpha[i].numpy(),
            source=stamps[i].numpy(),
            source_pixel_scale=float(scene.source.stamp_scale[i]),
            source_x=float(scene.source.x[i]),
            source_y=float(scene.source.y[i]),
            size=grid.width,
            pixel_scale=grid.pixel_scale,
            psf=instrument.kernel.double().numpy(),
            sky_sigma=instrument.background_variance**0.5,
            exposure=instrument.exposure,
        )
        for i in range(len(scene))
    ]


def timed(call, seconds):
    """Seconds for the first call, and for the best of the later ones."""
    times = []
    while len(times) < 2 or sum(times[1:]) < seconds:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return times[0], min(times[1:])


def render(renderer, scene):
    return renderer.observe(scene).image.cpu()


def compare(size, haloes, options):
    # The field of view stays 6.4 arcsec, so that every size holds the same arcs and haloes.
    camera = replace(MockGenerator().instrument, size=size, pixel_scale=6.4 / size)
    generator = MockGenerator(instrument=camera, subhaloes="none", lens_light="none", device=options.device)
    scene = make_scenes(generator, max(options.batches), haloes)
    theirs, per_image = for_peers(scene, camera), {}
    for batch in options.batches:
        first, best = timed(partial(render, generator.renderer, scene[:batch]), options.seconds)
        ours = best / batch
        results = {"simlens": (batch, first, best)}
        for name in options.peers:
            count = min(batch, max(2, 2 * int(options.budget / per_image.get(name, options.budget) / 2)))
            results[name] = count, *timed(PEERS[name](theirs[:count]), options.seconds)
            per_image[name] = results[name][2] / count
        for name, (count, first, best) in results.items():
            yield {
                "pixels": size,
                "subhaloes": haloes,
                "batch": batch,
                "code": name,
                "images_timed": count,
                "ms_per_image": f"{1e3 * best / count:.3g}",
                "times_simlens": f"{best / count / ours:.3g}",
                "warm_up_s": f"{max(0, first - best):.2f}",
            }


def interfaces(options):
    """Mocks as users draw them: lenses, S/N, lens light and haloes included, and on the command line files too."""
    for subhaloes in ("none", "training", "population"):
        generator = MockGenerator(subhaloes=subhaloes, dark_matter="paper", device=options.device)
        row = {"subhaloes": subhaloes}
        for batch in options.batches:
            row[f"python_batch_{batch}_ms"] = (
                f"{1e3 * timed(partial(generator, batch), options.seconds)[1] / batch:.3g}"
            )
        for count in (1, 256, 5000):
            with tempfile.TemporaryDirectory() as out:
                keys = (
                    f"n={count}",
                    "dark_matter=paper",
                    f"subhaloes={subhaloes}",
                    f"device={options.device}",
                    f"out={out}",
                )
                start = time.perf_counter()
                subprocess.run(
                    [sys.executable, "-m", "simlens.scripts.cli", "mock", *keys],
                    check=True,
                    capture_output=True,
                )
                row[f"command_n_{count}_s"] = f"{time.perf_counter() - start:.3g}"
        yield row


def record(path, rows):
    done = []
    for row in rows:
        print(*row.values(), sep="\t", flush=True)
        done.append(row)
        write_table(path, list(row), done)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, nargs="*", default=[128, 64, 256])
    parser.add_argument("--haloes", type=int, nargs="+", default=[0, 4, 750, 7500])
    parser.add_argument("--most", type=float, default=2e8, help="skip cases with more pixels × haloes than this")
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 256])
    parser.add_argument("--peers", nargs="*", default=list(PEERS), choices=list(PEERS))
    parser.add_argument("--seconds", type=float, default=0.7)
    parser.add_argument("--budget", type=float, default=2.5)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--interfaces", action="store_true", help="time MockGenerator and `simlens mock` instead")
    parser.add_argument("--out", type=Path, default=Path(__file__).parent / "results")
    options = parser.parse_args()
    if options.interfaces:
        record(options.out / "mock_interfaces.csv", interfaces(options))
    else:
        cases = [(size, haloes) for size in options.sizes for haloes in options.haloes]
        cases = [(size, haloes) for size, haloes in cases if size**2 * haloes <= options.most]
        record(options.out / "mock_speed.csv", (row for case in cases for row in compare(*case, options)))

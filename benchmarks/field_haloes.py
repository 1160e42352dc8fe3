"""Mocks with field haloes, beside other codes. Run it with OMP_NUM_THREADS=1.

accuracy  Σ(Δ/σ)² of whole images at S/N 300, against lenstronomy's multi-plane tracing of the same haloes.
draws     Our counts and concentrations, beside pyHalo's.
speed     CPU time for a whole 128² image, draws included, against pyHalo with lenstronomy or with JAXtronomy.
"""

import argparse
import itertools
import time
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from multi_plane_peer import deflectors, traced_image
from records import record

import simlens as sl
from simlens.dark_matter.concentration import m200_and_concentration
from simlens.dark_matter.population import populated
from simlens.dark_matter.sightlines import Sightlines
from simlens.runtime.seeds import generators

REDSHIFTS = (0.2, 0.6), (0.5, 2.0)
RADIUS = 1.2


def generator(z, **keys):
    """The default lenses and sources at these redshifts. The peers draw no lens galaxy, so neither do we."""
    limits = {"z_lens": z[0], "z_source": z[1], "einstein_radius": RADIUS}
    population = {key: (value, value + 1e-6) for key, value in limits.items()}
    return sl.MockGenerator(device="cpu", population=population, lens_light="none", **keys)


def accuracy(count=12):
    keys = {"lens_light": "none", "haloes": {"light": False}, "population": {"signal_to_noise": (300, 300)}}
    mocks = sl.MockGenerator(device="cpu", seed=1, **keys)
    scenes, camera = [mocks([i]).scene for i in range(count)], mocks.instrument

    def with_heavy_halo(scene, plane):
        """1e11 M☉, on the ring."""
        haloes = scene.field_haloes.map(torch.clone)
        radius = scene.lens.einstein_radius * haloes.planes.lever[0, plane].clamp(max=1)
        for column, value in (haloes.mass, 1e11), (haloes.x, 0.8 * radius), (haloes.y, 0.6 * radius):
            column[0, plane, 0] = float(value)
        haloes.concentration[0, plane, 0] = 9
        return replace(scene, field_haloes=haloes)

    cases = {"population": scenes}
    for side, plane in ("in front", 1), ("behind", 2):
        cases[f"and 1e11 {side}"] = [with_heavy_halo(scene, plane) for scene in scenes[: count // 3]]
    for case, some in cases.items():
        pairs = ((mocks.renderer.image(scene), traced_image(scene, camera)) for scene in some)
        errors = [float(((ours - theirs) ** 2 / camera.variance(theirs)).sum()) for ours, theirs in pairs]
        values = {"images": len(some), "median": f"{np.median(errors):.2g}", "maximum": f"{max(errors):.2g}"}
        record("field_accuracy", {"case": case}, values)


def pyhalo(z, **keys):
    from pyHalo.PresetModels.cdm import CDM

    cone = {"log_mlow": 7, "log_mhigh": 11.5, "cone_opening_angle_arcsec": 4 * RADIUS, "mass_threshold_sis": None}
    return CDM(*z, **cone | keys)


def draws():
    for z, count in zip(REDSHIFTS, (300, 40), strict=True):
        np.random.seed(0)  # noqa: NPY002 (pyHalo draws from NumPy's global generator.)
        haloes = [halo for _ in range(count) for halo in pyhalo(z, log_mlow=8).halos]
        theirs = np.transpose([(one.mass, one.c, one.z) for one in haloes if not one.is_subhalo])
        columns = {"pyhalo": _statistics(z, count, *theirs, [one.mass for one in haloes if one.is_subhalo])}

        count, model = 2000, sl.DarkMatter(log_m_cutoff=7)
        lenses = generator(z, subhaloes="none")(1).scene[[0] * count]
        sightlines = Sightlines.of(lenses, sl.distances(), model, 1, 1)
        scene = populated(lenses, generators([(i,) for i in range(count)]), sightlines, model, model.parameters(count))
        field, own, lens = scene.field_haloes, scene.subhaloes, scene.lens[:, None, None]
        values = field.mass, field.concentration, field.planes.redshift[..., None].expand_as(field.mass)
        peak = (column[own.mass > 0].numpy() for column in (own.mass, own.radius))
        m200 = m200_and_concentration(*peak, sl.distances().density_of_universe(z[0]))[0]
        # Behind the lens, pyHalo's cone closes as 1 − 0.95 β.
        cone = 2 * RADIUS * (0.05 + 0.95 * field.planes.lever.clamp(max=1))[..., None]
        for name, kept in ("simlens", True), ("simlens_in_its_cone", (field.x - lens.x).hypot(field.y - lens.y) < cone):
            columns[name] = _statistics(z, count, *(one[(field.mass > 1e8) & kept].numpy() for one in values), m200)
        for quantity in columns["simlens"]:
            cells = {name: "{:.3g} ± {:.1g}".format(*found[quantity]) for name, found in columns.items()}
            record("field_draws", {"z_lens": z[0], "z_source": z[1], "quantity": quantity}, cells)


def _statistics(z, count, mass, concentration, redshift, subhalo_mass):
    """Each value and its error, for haloes of 1e8–1e9 M☉ in M200."""

    def per_lens(chosen):
        return chosen.sum() / count, chosen.sum() ** 0.5 / count

    light, near = (mass > 1e8) & (mass < 1e9), abs(redshift - z[0]) < z[0] / 3
    dex = np.log10(concentration * (mass / 1e8) ** 0.05)[light & near]
    return {
        "field haloes": per_lens(light),
        "subhaloes": per_lens((np.array(subhalo_mass) > 1e8) & (np.array(subhalo_mass) < 1e9)),
        "concentration near the lens at 1e8": (10 ** dex.mean(), 10 ** dex.mean() * 2.3 * dex.std() / len(dex) ** 0.5),
        "its scatter in dex": (dex.std(), dex.std() / (2 * len(dex)) ** 0.5),
    }


def jax_tracer(scene, camera):
    """JAXtronomy's profiles in float32, scanned over each plane's haloes: its own tracer compiles anew for each draw.

    Only the rays are timed, and the source, the PSF and the noise are left out in its favour.
    """
    import jax
    import jax.numpy as jnp
    from jaxtronomy.LensModel.Profiles.nfw import NFW
    from jaxtronomy.LensModel.Profiles.tnfw import TNFW

    jax.config.update("jax_enable_x64", False)  # JAXtronomy turns it on.
    groups = itertools.groupby(sorted(deflectors(scene), key=lambda one: one[1]), lambda one: one[:2])
    planes = [(name, [keys for *_, keys in haloes]) for (name, _), haloes in groups if name in ("NFW", "TNFW")]
    tables = [{key: np.float32([halo[key] for halo in haloes]) for key in haloes[0]} for _, haloes in planes]
    profiles = [(NFW if name == "NFW" else TNFW).derivatives for name, _ in planes]

    @jax.jit
    def traced(rays, tables):
        for profile, table in zip(profiles, tables, strict=True):

            def add(total, halo, profile=profile, rays=rays):
                return total + jnp.stack(profile(*rays, **halo)), None

            rays = rays - jax.lax.scan(add, jnp.zeros_like(rays), table)[0]
        return rays

    rays = jnp.asarray(np.meshgrid(*(axis.numpy() for axis in camera.grid.axes(torch.zeros(1)))))
    return lambda: traced(rays, tables).block_until_ready()


def cpu_seconds(call, repeats=1):
    start = time.process_time()
    for _ in range(repeats):
        call()
    return (time.process_time() - start) / repeats


def speed():
    for z in REDSHIFTS:
        ours, index = (
            {name: generator(z, dark_matter=name) for name in ("standard", "paper", "sidm")},
            itertools.count(),
        )
        mocks, camera = ours["standard"](32), ours["standard"].instrument
        counts = [float(haloes.count.double().mean()) for haloes in (mocks.scene.subhaloes, mocks.scene.field_haloes)]
        # pyHalo is set to draw as many haloes of each kind as we do, and the tracers get one of our own draws.
        usual = [halo.is_subhalo for _ in range(4) for halo in pyhalo(z).halos]
        scaled = {"sigma_sub": 0.025 * counts[0] * 4 / sum(usual)}
        scaled["LOS_normalization"] = counts[1] * 4 / (len(usual) - sum(usual))
        total = mocks.scene.subhaloes.count + mocks.scene.field_haloes.count
        scene = mocks.scene[int((total - sum(counts)).abs().argmin())]
        calls = {name: lambda one=one, index=index: one(itertools.islice(index, 64)) for name, one in ours.items()}
        calls["pyhalo"] = lambda z=z, scaled=scaled: pyhalo(z, **scaled).lensing_quantities()
        calls |= {"lenstronomy": partial(traced_image, scene, camera), "jaxtronomy": jax_tracer(scene, camera)}
        rounds = [[cpu_seconds(call) for call in calls.values()] for _ in range(4)][1:]
        ms = {
            name: 1e3 * one / (64 if name in ours else 1) for name, one in zip(calls, np.median(rounds, 0), strict=True)
        }
        ratios = {
            f"pyhalo_{peer}_times": (ms["pyhalo"] + ms[peer]) / ms["standard"] for peer in ("lenstronomy", "jaxtronomy")
        }
        values = {"haloes": sum(counts)} | {f"{name}_ms": value for name, value in ms.items()} | ratios
        values["standard_over_paper"] = ms["standard"] / ms["paper"]
        record(
            "field_speed", {"z_lens": z[0], "z_source": z[1]}, {k: f"{float(f'{v:.3g}'):g}" for k, v in values.items()}
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", choices=("accuracy", "draws", "speed"))
    globals()[parser.parse_args().part]()

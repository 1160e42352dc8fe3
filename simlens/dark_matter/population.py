"""Drawing whole populations of haloes, under any dark-matter model."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

import numpy as np
import torch
from scipy.special import ndtri

from simlens.dark_matter import field
from simlens.dark_matter.halo_list import HaloList
from simlens.dark_matter.model import DarkMatter, Parameters
from simlens.dark_matter.sightlines import Sightlines
from simlens.dark_matter.subhaloes import Host, draw_populations, with_sheet
from simlens.lensing.scene import MAX_SUBHALOES, Scene, Subhaloes
from simlens.runtime.devices import map_chunks
from simlens.runtime.errors import InputError

_LENSES_PER_CORE = 64
_SLOPE = 0.9
"""Field haloes are drawn from dn/dlog m ∝ m^−0.9, and then thinned to the true mass function."""


def populated(
    scene: Scene,
    randoms: Sequence[np.random.Generator],
    lenses: Sightlines | Host,
    model: DarkMatter,
    amounts: Parameters,
) -> Scene:
    """Each lens of `scene` with a whole population, from its own generator. Only `paper` needs no sightlines."""
    if isinstance(lenses, Sightlines):
        return _with_planes(scene, randoms, lenses, model, amounts)
    parts, pairs = [], list(zip(amounts.f_sub.tolist(), amounts.log_m_hm.tolist(), strict=True))
    for pair, alike in groupby(range(len(scene)), pairs.__getitem__):
        rows, function = list(alike), model.mass_function_at(*pair)
        hosts = lenses.take(np.array(rows))
        drawn = draw_populations([randoms[row] for row in rows], hosts, model.haloes, function)
        parts.append(with_sheet(drawn, hosts, model.haloes, function))
    return scene.with_subhaloes(parts[0] if len(parts) == 1 else Subhaloes.join(parts))


def _with_planes(
    scene: Scene, randoms: Sequence[np.random.Generator], sightlines: Sightlines, model: DarkMatter, amounts: Parameters
) -> Scene:
    """Every core draws some of the lenses, or the host would keep a GPU waiting."""

    def some(start: int) -> Scene:
        span = slice(start, start + _LENSES_PER_CORE)
        lines = sightlines[np.arange(len(scene))[span]]
        haloes = draw_haloes(randoms[span], lines, model, amounts[span])
        return haloes.placed(scene[span], lines, model, amounts[span], is_population=True)

    parts = map_chunks(some, range(0, len(scene), _LENSES_PER_CORE), torch.device("cpu"))
    names = ["subhaloes", "field_haloes", *["halo_light"] * bool(model.haloes.light)]
    columns = {name: [getattr(part, name) for part in parts] for name in names}
    return replace(scene, **{name: column[0].join(column) for name, column in columns.items()})


def draw_haloes(
    randoms: Sequence[np.random.Generator], sightlines: Sightlines, model: DarkMatter, amounts: Parameters
) -> HaloList:
    """A Poisson population for each lens, from its own generator: uniform on each plane, heaviest subhalo first.

    Under one seed, a warmer model's field haloes are some of a colder one's.
    """
    lens_plane, planes = sightlines.lens_plane, sightlines.plane_count
    half_mode_masses, kind = np.unique(amounts.log_m_hm, return_inverse=True)
    functions = [model.mass_function_at(1.0, mass) for mass in half_mode_masses.tolist()]
    per_mass = np.array([function.above() for function in functions])

    lowest, highest = 10 ** (-_SLOPE * np.array([max(field.LOG_MASS[0], model.log_m_cutoff or 0), field.LOG_MASS[-1]]))
    excess = sightlines.log_per_dex + _SLOPE * field.LOG_MASS
    envelope = excess.max(2)
    expected = amounts.field_amplitude[:, None] * sightlines.area * 10**envelope * (lowest - highest)
    expected /= _SLOPE * math.log(10)
    expected[:, lens_plane] = sightlines.hosts.mass * amounts.f_sub * per_mass[kind]
    if expected.sum(1).max() > 0.99 * MAX_SUBHALOES:
        raise InputError(f"A lens would hold over {MAX_SUBHALOES:,} haloes: lower f_sub, or set log_m_cutoff.")

    # The subhaloes come last, so that their number changes no field halo.
    others, counts, blocks = np.arange(planes) != lens_plane, np.zeros(expected.shape, int), []
    for random, mean, count in zip(randoms, expected, counts, strict=True):
        count[others] = random.poisson(mean[others])
        outside, front = random.random((count.sum(), 7)), count[:lens_plane].sum()
        count[lens_plane] = random.poisson(mean[lens_plane])
        own = random.random((count[lens_plane], 7))
        own[:, 0].sort()
        blocks += [outside[:front], own, outside[front:]]
    rank, kept, area, turns, shape, stars, collapse = np.concatenate(blocks).T
    row = np.arange(counts.size).repeat(counts.ravel())
    image, plane = np.divmod(row, planes)

    log_mass = np.log10(highest + rank * (lowest - highest)) / -_SLOPE
    share = 10 ** field.at_mass(excess - envelope[..., None], row, log_mass)
    if amounts.log_m_hm.max() > -np.inf:
        share *= field.warm_suppression(10**log_mass, amounts.log_m_hm[image])
    first = (counts.cumsum().reshape(counts.shape) - counts)[:, lens_plane]
    for number, start, count in zip(kind.tolist(), first.tolist(), counts[:, lens_plane].tolist(), strict=True):
        span = slice(start, start + count)
        log_mass[span], share[span] = functions[number].log_mass_at(rank[span] * per_mass[number]), 1

    radius, angle = sightlines.radius().ravel()[row] * np.sqrt(area), (2 * np.pi * turns).astype(np.float32)
    hosts = sightlines.hosts
    x, y = np.take(hosts.x, image) + radius * np.cos(angle), np.take(hosts.y, image) + radius * np.sin(angle)
    offset, collapsed = (model.haloes.scatter or 0) * ndtri(shape), collapse < amounts.collapsed_fraction[image]
    return HaloList(image, plane, 10**log_mass, x, y, offset, stars, collapsed)[kept < share]

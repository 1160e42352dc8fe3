"""From a raw cutout to its best smooth model (Vegetti et al., §4.1), with nothing known beforehand."""

from dataclasses import replace
from typing import Annotated, Literal, get_args

import torch
from pydantic import Field
from torch import Tensor

from detector.fit import macro
from detector.fit.delaunay import Form
from detector.imaging.cutout import Cutout
from detector.imaging.evidence import Solution, SourcePlane
from detector.imaging.mass import MassModel
from detector.imaging.multistart import smooth_multistart
from detector.prepare.cutouts import Hints, prepare
from detector.prepare.neighbours import peaks_in
from detector.prepare.pixels import LARGEST
from simlens.dark_matter.galaxies import SATELLITE_REACH
from simlens.dark_matter.subhaloes import Host
from simlens.lensing.cosmology import distances
from simlens.observing.observation import Observation
from simlens.runtime.settings import PathText, settings

_FIELD = 8.0
"""Arcsec on a side. A larger cutout is cropped."""
_SATELLITE_GAIN = 10.0
"""A neighbour within `SATELLITE_REACH` gets a mass, if that raises the log evidence by this much."""
_WORTH_A_FINER_MESH = 5.0
_BLOB = 0.08
"""Arcsec: the Gaussian width of a small galaxy."""


@settings
class ModelSettings:
    """The smooth model, and the choices that the evidence makes for it."""

    multipoles: Annotated[float, Field(ge=0, le=0.1)] = 0.01
    """The largest amplitude allowed in the smooth lens. Real lenses have them, and they would pass for subhaloes."""
    source_pixels: Annotated[tuple[Annotated[int, Field(ge=30, le=4000)], ...], Field(min_length=1)] = (300, 550, 1000)
    regularisation: Literal["best", Form] = "best"
    supersampling: Annotated[int, Field(ge=1, le=4)] = 2
    cosmology: PathText = "Planck15"


def fit_cutout(observation: Observation, hints: Hints, config: ModelSettings) -> tuple[Solution, Cutout]:
    """The best smooth model of a batch of one, and the cutout as it was with the first, blind lens galaxy."""
    first = _blind_cutout(observation, hints)
    best = _best_start(first, config)
    if blobs := _unlensed_peaks(best):
        first = _blind_cutout(observation, replace(hints, neighbours=(*hints.neighbours, *blobs)))
        best = _best_start(first, config)
    cutout = first.refitted(best.arcs)
    best = remeshed(replace(best, plane=replace(best.plane, supersampling=config.supersampling)), cutout)
    if config.multipoles:
        best = best.with_multipoles(config.multipoles)
    best = _with_satellites(best.optimised(), hints)
    forms = get_args(Form) if config.regularisation == "best" else (config.regularisation,)
    return _best_source(best, sorted(config.source_pixels), forms).optimised(), first


def remeshed(solution: Solution, cutout: Cutout | None = None, nodes: int | None = None) -> Solution:
    """On a new mesh under its own lens."""
    old = solution.plane
    keys = nodes or old.mesh.nodes, old.form, old.supersampling
    plane = SourcePlane.under(cutout or old.cutout, solution.mass, solution.parameters, *keys)
    return replace(solution, plane=plane).regularised()


def _unlensed_peaks(solution: Solution) -> list[tuple[float, float]]:
    """The peaks that a blob of foreign light explains better than any source can, even on the ring itself."""
    cutout, cells = solution.cutout, solution.cutout.cells
    if not len(peaks := cells.x.new_tensor(peaks_in(cutout.pixels))):
        return []
    squared = (cells.x - peaks[:, :1]) ** 2 + (cells.y - peaks[:, 1:]) ** 2
    blobs = (-squared / (2 * max(_BLOB / cutout.pixel_scale, 0.8) ** 2)).exp() @ cells.blur
    found, expected = (values[0] for values in solution.projection.test(blobs))
    share = found / expected * blobs[0].square().sum(1) / (blobs[0] @ cells.data[0])
    return [(x, y) for x, y in peaks[(found > 10) & (share > 0.6)].tolist()]


def _blind_cutout(observation: Observation, hints: Hints) -> Cutout:
    prepared = prepare(observation, [hints])
    masked = prepared.masked.cropped(min(LARGEST, round(_FIELD / float(observation.pixel_scale))))
    cutout = Cutout.of(masked, prepared.surroundings[0])
    return cutout if hints.centre is None else cutout.centred(cutout.pixels.centre.new_tensor([hints.centre]))


def _best_start(cutout: Cutout, config: ModelSettings) -> Solution:
    """The best of the multistart's finalists, on the coarsest mesh."""
    form, rivals = "adaptive_gradient" if config.regularisation == "best" else config.regularisation, []
    for lens in smooth_multistart(cutout):
        mass = _mass_model(cutout, lens, config)
        plane = SourcePlane.under(cutout, mass, lens, min(config.source_pixels), form, 2)
        rivals.append(Solution(plane, mass, lens, 0.0).regularised(14).optimised())
    return max(rivals, key=lambda one: one.log_posterior)


def _mass_model(cutout: Cutout, lens: Tensor, config: ModelSettings) -> MassModel:
    observation, scale, cosmos = cutout.observation, cutout.pixel_scale, distances(config.cosmology)
    geometry = cosmos.geometry(float(observation.z_lens), float(observation.z_source))
    units = float(geometry.kpc_per_arcsec), float(geometry.critical_density), cosmos.hubble_constant
    mean, width = (row[0].double() for row in macro.prior(cutout.pixels.pixel_scale, 0, cutout.pixels.centre))
    return MassModel(
        Host(0, 0, float(macro.LensParameters(lens).einstein_radius) * scale, 0, *units), scale, mean, width
    )


def _with_satellites(best: Solution, hints: Hints) -> Solution:
    """The user's satellite always gets a mass. Of the other neighbours, the two nearest may."""
    neighbours = best.parameters.new_tensor(best.cutout.surroundings.neighbours)
    distance = (neighbours - best.lens.centre).norm(dim=1) / best.lens.einstein_radius
    given = (
        []
        if hints.satellite is None
        else [int((neighbours - distance.new_tensor(hints.satellite)).norm(dim=1).argmin())]
    )
    for index in dict.fromkeys(given + distance.argsort()[:2].tolist()):
        if (stated := index in given) or distance[index] < SATELLITE_REACH:
            start = torch.cat([neighbours.new_tensor([9.5]), neighbours[index]])
            mass = best.mass.with_halo("pseudo_jaffe", start)
            trial = replace(best, mass=mass, parameters=torch.cat([best.parameters, start])).optimised()
            if stated or trial.log_posterior > best.log_posterior + _SATELLITE_GAIN:
                best = remeshed(trial).optimised()
    return best


def _best_source(solution: Solution, sizes: list[int], forms: tuple[Form, ...]) -> Solution:
    best = None
    for size in sizes:
        plane = remeshed(solution, nodes=size).plane
        rivals = (replace(solution, plane=replace(plane, form=form)).regularised(14) for form in forms)
        rival = max(rivals, key=lambda one: one.log_evidence)
        if best is not None and rival.log_evidence < best.log_evidence + _WORTH_A_FINER_MESH:
            break
        best = rival
    assert best is not None
    return best

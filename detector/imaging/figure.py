"""The one figure that sums up gravitational imaging of an image."""

from typing import Any

import numpy as np
from matplotlib.colors import AsinhNorm, CenteredNorm

from detector.detections import OK
from detector.imaging.result import ImageAnalysis
from simlens.observing.figures import panels
from simlens.runtime.errors import InputError
from simlens.runtime.results import Figure

_TITLES = (
    "Data",
    "Lens light",
    "Data less lens light",
    "Model",
    "Residual (σ)",
    "Source",
    "Corrections (κ)",
    "Sensitivity",
)


def plot_analysis(result: ImageAnalysis) -> Figure:
    """Masked pixels are grey, the searched region is outlined, and a cross marks the best subhalo."""
    if (smooth := result.smooth) is None:
        raise InputError(f"{result.title} has no model to draw: {result.status}.")
    figure, grid = panels(_TITLES, 4, margin=2.4)
    lens, candidate = result.lens, result.candidate
    image, noise, mask = (plane[0].numpy() for plane in (smooth.fitted.image, smooth.fitted.noise, smooth.fitted.mask))
    sigma, (x, y), half = np.median(noise), lens.centre, 2.1 * lens.einstein_radius
    up, across = np.array(image.shape) * smooth.pixel_scale / 2
    frame: dict[str, Any] = {"origin": "lower", "extent": (-across, across, -up, up)}
    rest = np.ma.array(image - smooth.galaxy, mask=mask)
    for pair, planes in ((grid[:2], (image, smooth.galaxy)), (grid[2:4], (rest, smooth.arcs))):
        for axes, plane in zip(pair, planes, strict=True):
            brightest = max(planes[1].max(), smooth.arcs.max(), 3 * sigma)
            axes.imshow(plane, "magma", AsinhNorm(3 * sigma, -sigma, brightest), **frame)
    figure.colorbar(grid[4].imshow((rest - smooth.arcs) / noise, "RdBu_r", vmin=-4, vmax=4, **frame), shrink=0.8)
    if smooth.region.any():
        grid[3].contour(smooth.region, [0.5], colors="c", linewidths=0.7, **frame)
    verdict = result.status
    if candidate is not None:
        figure.colorbar(grid[6].imshow(candidate.convergence, "PuOr_r", CenteredNorm(), **frame), shrink=0.8)
        grid[6].plot(*candidate.best.position, "k+" if result.detected else "C7+", ms=9)
        if verdict == OK:
            verdict = f"Δln E = {candidate.best.delta_log_evidence:.0f}, {'a' if result.detected else 'no'} detection"
    if result.status == OK:
        limits = grid[7].imshow(result.lightest("pseudo_jaffe").clip(max=12), "viridis_r", vmin=8, vmax=11, **frame)
        figure.colorbar(limits, label="log$_{10}$ M/M$_\\odot$", extend="max", shrink=0.8)
    for axes in grid:
        axes.set(xlim=(x - half, x + half), ylim=(y - half, y + half), facecolor="0.7", aspect=1)
    edges = (lens.source_centre[:, None] + np.array([-0.5, 0.5]) * len(lens.source) * lens.source_pixel_scale).tolist()
    grid[5].imshow(lens.source, "magma", origin="lower", extent=(*edges[0], *edges[1]))
    grid[5].set(xlim=edges[0], ylim=edges[1])
    figure.suptitle(f"{result.title}: {verdict}", parse_math=False)
    return figure

"""The one figure that sums up gravitational imaging of an image."""

from typing import Any

import numpy as np
from matplotlib.colors import AsinhNorm, CenteredNorm

from detector.detections import OK
from detector.imaging.detector import is_detection
from sensitivity.maps.map import SensitivityMap
from simlens.observing.figures import panels
from simlens.runtime.results import Figure
from simlens.runtime.shards import Arrays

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


def plot_analysis(title: str, fit: Arrays, sensitivity: SensitivityMap | None) -> Figure:
    """Masked pixels are grey, the searched region is outlined, and a cross marks the best subhalo."""
    figure, grid = panels(_TITLES, 4, margin=2.4)
    sigma, (x, y), half = np.median(fit["noise"]), fit["centre"], 2.1 * fit["einstein_radius"]
    up, across = np.array(fit["image"].shape) * fit["pixel_scale"] / 2
    frame: dict[str, Any] = {"origin": "lower", "extent": (-across, across, -up, up)}
    rest = fit["image"] - fit["galaxy"]
    for pair, planes in (
        (grid[:2], (fit["image"], fit["galaxy"])),
        (grid[2:4], (np.ma.array(rest, mask=fit["mask"]), fit["arcs"])),
    ):
        for axes, plane in zip(pair, planes, strict=True):
            brightest = max(planes[1].max(), fit["arcs"].max(), 3 * sigma)
            axes.imshow(plane, "magma", AsinhNorm(3 * sigma, -sigma, brightest), **frame)
    residual = np.ma.array((rest - fit["arcs"]) / fit["noise"], mask=fit["mask"])
    figure.colorbar(grid[4].imshow(residual, "RdBu_r", vmin=-4, vmax=4, **frame), shrink=0.8)
    if fit["region"].any():
        grid[3].contour(fit["region"], [0.5], colors="c", linewidths=0.7, **frame)
    if "convergence" in fit:
        figure.colorbar(grid[6].imshow(fit["convergence"], "PuOr_r", CenteredNorm(), **frame), shrink=0.8)
        grid[6].plot(*(fit["centre"] + fit["offset"]), "k+" if is_detection(fit) else "C7+", ms=9)
    if sensitivity is not None:
        figure.colorbar(sensitivity.draw(grid[7]), label="log$_{10}$ M/M$_\\odot$", extend="max", shrink=0.8)
    for axes in grid:
        axes.set(xlim=(x - half, x + half), ylim=(y - half, y + half), facecolor="0.7", aspect=1)
    edges = (fit["source_centre"][:, None] + np.array([-0.5, 0.5]) * len(fit["source"]) * fit["source_scale"]).tolist()
    grid[5].imshow(fit["source"], "magma", origin="lower", extent=(*edges[0], *edges[1]))
    grid[5].set(xlim=edges[0], ylim=edges[1])
    verdict = str(fit["status"])
    if verdict == OK:
        verdict = f"Δln E = {fit['delta_log_evidence']:.0f}, {'a' if is_detection(fit) else 'no'} detection"
    figure.suptitle(f"{title}: {verdict}", parse_math=False)
    return figure

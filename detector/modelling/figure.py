"""The figure of a lens's model, and its critical curves and caustics."""

from typing import TYPE_CHECKING

import numpy as np
from contourpy import contour_generator
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.collections import LineCollection
from matplotlib.colors import AsinhNorm, Normalize
from matplotlib.transforms import Affine2D

from detector.fit.result import MassFit
from detector.modelling.band import BandModel
from simlens.runtime.results import Figure

if TYPE_CHECKING:
    from detector.modelling.result import LensModel

_TITLES = "Data", "Data less galaxy", "Model", "Residual (σ)", "Source"
_PANEL, _GAP, _LEFT, _RIGHT, _TOP, _BOTTOM = 2.3, 0.06, 0.3, 0.1, 0.6, 0.1
"""Inches. A fixed layout without ticks is drawn several times faster, which counts over a survey."""
_REACH = 2.2
"""Einstein radii that are shown on each side of the lens."""
_RAYS, _STEP = 90, 1e-6
_SIGMAS = 5


def critical_curves(mass: MassFit) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """The lines [n, 2] on which the magnification is infinite, and the caustics to which the lens takes them."""
    axis = np.linspace(-_REACH, _REACH, _RAYS) * mass.einstein_radius
    x, y = np.meshgrid(mass.x + axis, mass.y + axis)
    # Differences between the grid's own points would draw a false curve round a singular centre.
    here = mass.deflection(x, y)
    by_x, by_y = ((mass.deflection(*moved) - here) / _STEP for moved in ((x + _STEP, y), (x, y + _STEP)))
    lines = contour_generator(x, y, (1 - by_x[0]) * (1 - by_y[1]) - by_x[1] * by_y[0]).lines(0)
    curves = [np.asarray(line) for line in lines]
    return curves, [curve - mass.deflection(*curve.T).T for curve in curves]


def plot_model(model: "LensModel") -> Figure:
    """A row for each band, all along the axes of the first. Masked pixels are grey where a fit is judged."""
    model.band()
    assert model.mass is not None
    mass, rows, pitch = model.mass, len(model.bands), _PANEL + _GAP
    width, height = _LEFT + 5 * pitch + _RIGHT, _TOP + rows * pitch + _BOTTOM
    figure, (curves, caustics) = Figure(figsize=(width, height)), critical_curves(mass)
    for row, band in enumerate(model.bands):
        bottom = (_BOTTOM + (rows - 1 - row) * pitch) / height
        boxes = [((_LEFT + i * pitch) / width, bottom, _PANEL / width, _PANEL / height) for i in range(5)]
        grid = [figure.add_axes(box, facecolor="0.7") for box in boxes]
        _draw_band(grid, band, mass)
        for axes, lines in ((grid[1], curves), (grid[4], caustics)):
            axes.add_collection(LineCollection(lines, colors="c", linewidths=0.7), autolim=False)
        for axes, title in zip(grid, _TITLES, strict=True):
            axes.xaxis.set_visible(False)
            axes.yaxis.set_visible(False)
            if row == 0:
                axes.text(0.5, 1.03, title, transform=axes.transAxes, ha="center", size=10)
        grid[0].text(
            -0.02, 0.5, band.band, transform=grid[0].transAxes, rotation=90, ha="right", va="center", parse_math=False
        )
    summary = f"Einstein radius {mass.einstein_radius:.3f}″, slope {mass.slope:.2f}, axis ratio {mass.axis_ratio:.2f}"
    title = f"{model.name}: {model.status}. {summary}"
    figure.text(0.5, 1 - 0.2 / height, title, ha="center", va="center", size=11, parse_math=False)
    return figure


def _draw_band(grid: list[Axes], band: BandModel, mass: MassFit) -> None:
    sigma = float(np.median(band.noise))  # The unit of all panels, since a flux may be of any size.
    arcs = np.ma.array(band.data - band.galaxy - band.foreground, mask=band.mask) / sigma
    whole, faint = (AsinhNorm(3, -1, max(light.max() / sigma, 4)) for light in (band.model, band.arcs))
    residual = np.ma.array(band.residual / band.noise, mask=band.mask)
    panels = (
        (band.data / sigma, "magma", whole),
        (arcs, "magma", faint),
        (band.model / sigma, "magma", whole),
        (residual, "RdBu_r", Normalize(-_SIGMAS, _SIGMAS)),
    )
    reach = min(_REACH * mass.einstein_radius, max(band.data.shape) * band.pixel_scale / 2)
    for axes, (picture, colours, norm) in zip(grid, panels, strict=False):
        _show(axes, ScalarMappable(norm, colours).to_rgba(picture, bytes=True), band.to_frame)
        _frame(axes, np.array([mass.x, mass.y]), reach)
    source = band.source / (band.source.max() if band.source.max() > 0 else 1)
    _show(grid[4], ScalarMappable(AsinhNorm(0.15, 0, 1), "magma").to_rgba(source, bytes=True), band.source_to_frame)
    grid[4].set_facecolor("k")
    _frame(grid[4], *_source_view(band, mass))
    grid[3].text(0.96, 0.04, f"−{_SIGMAS} blue, +{_SIGMAS} red", transform=grid[3].transAxes, ha="right", size=8)
    for axes in (grid[0], grid[4]):
        _scale_bar(axes)


def _source_view(band: BandModel, mass: MassFit) -> tuple[np.ndarray, float]:
    """The middle and half the side of a square that holds most of the source's light, and the heart of the caustic."""
    angle = np.linspace(0, 2 * np.pi, 16, endpoint=False)
    ring = [[mass.x], [mass.y]] + mass.einstein_radius * np.array([np.cos(angle), np.sin(angle)])
    behind, source = (ring - mass.deflection(*ring)).mean(1), band.source_position
    margin, size = 0.25 * mass.einstein_radius, np.fmin(3 * band.source_half_light_radius, 2 * mass.einstein_radius)
    low, high = np.minimum(behind - margin, source - size), np.maximum(behind + margin, source + size)
    return (low + high) / 2, float((high - low).max()) / 2


def _show(axes: Axes, colours: np.ndarray, to_frame: np.ndarray) -> None:
    transform = Affine2D(np.vstack([to_frame, [0, 0, 1]])) + axes.transData
    axes.imshow(colours, origin="lower", interpolation="nearest", aspect="auto", transform=transform)


def _frame(axes: Axes, centre: np.ndarray, half: float) -> None:
    axes.set_xlim(centre[0] - half, centre[0] + half)
    axes.set_ylim(centre[1] - half, centre[1] + half)


def _scale_bar(axes: Axes) -> None:
    width = float(np.ptp(axes.get_xlim()))
    length = max((one for one in (0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5) if one < 0.35 * width), default=0.01)
    axes.plot([0.05, 0.05 + length / width], [0.05, 0.05], "w", transform=axes.transAxes, solid_capstyle="butt")
    axes.text(0.05, 0.07, f"{length:g}″", color="w", size=8, transform=axes.transAxes)

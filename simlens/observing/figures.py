"""Pictures of observations."""

import math
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes

from simlens.observing.observation import Observation
from simlens.runtime.results import Figure


def show_image(axes: Axes, observation: Observation) -> None:
    """Draw a batch of one as S/N per pixel, with axes in arcsec from the middle of the image."""
    ratio = (observation.image / observation.noise).masked_fill(observation.mask, 0)[0].cpu().numpy()
    up, across = np.array(ratio.shape) * float(observation.pixel_scale[0]) / 2
    stretched = np.arcsinh(ratio / 4)
    extent = -across, across, -up, up
    axes.imshow(stretched, origin="lower", cmap="magma", extent=extent, vmin=-0.2, vmax=max(stretched.max(), 1))


def panels(titles: Sequence[str], columns: int, margin: float = 0.4) -> tuple[Figure, list[Axes]]:
    """A square panel in arcsec for each title, with `margin` inches to spare at the side."""
    columns = min(columns, len(titles))
    rows = math.ceil(len(titles) / columns)
    figure = Figure(figsize=(2.6 * columns + margin, 2.7 * rows + 0.3), layout="constrained")
    for i, title in enumerate(titles):
        figure.add_subplot(rows, columns, i + 1).set_title(title, fontsize=9, parse_math=False)
    figure.supxlabel("arcsec", fontsize=9)
    return figure, figure.axes


def gallery(observation: Observation, titles: Sequence[str] = (), columns: int = 4) -> Figure:
    """A figure with a panel for each image, which shows S/N per pixel on an arcsinh stretch."""
    figure, grid = panels(titles or [""] * len(observation), columns)
    for i, axes in enumerate(grid):
        show_image(axes, observation[i])
    return figure

"""Pictures of why the neural detector fired."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from detector.fit.cells import Cells
from detector.fit.matched_filter import HALF_WIDTH, Frame, matched_filter
from detector.fit.smooth import SmoothFit
from detector.neural.features import SCALES
from detector.prepare.pixels import Pixels
from simlens.runtime.results import Figure


@torch.no_grad()
def plot_candidates(candidates: Sequence[tuple[str, Pixels, SmoothFit]]) -> Figure:
    """A row for each titled fit: image, smooth model, residual and the matched filter's significance."""
    # Fixed margins: laying out so many colour bars automatically would triple the time to draw them.
    height = 2.6 * len(candidates) + 0.5
    figure = Figure(figsize=(12, height))
    figure.subplots_adjust(0.04, 0.55 / height, 0.98, 1 - 0.3 / height, 0.22, 0.25)
    for panels, (title, pixels, fit) in zip(
        figure.subplots(len(candidates), 4, squeeze=False), candidates, strict=True
    ):
        cells, scale = fit.lensed.cells, float(pixels.pixel_scale)
        significance = matched_filter(fit, Frame.of(fit), SCALES, 128)[0][0].amax(0).cpu()
        (x, y), reach = (
            (fit.lens.centre[0] * scale).tolist(),
            HALF_WIDTH * scale * float(fit.lens.einstein_radius[0]),
        )
        edges = [float(axis[end] + pad) * scale for axis in (pixels.x, pixels.y) for end, pad in ((0, -0.5), (-1, 0.5))]
        box = x - reach, x + reach, y - reach, y + reach
        model = _painted(pixels, cells, fit.lensed.model / (cells.root_weight + 1e-9))
        residual = _painted(pixels, cells, fit.residual)
        light = {"cmap": "magma", "vmin": -2, "vmax": np.nanmax(model), "extent": edges}
        pictures = {
            title: (pixels.image[0].cpu().numpy(), light),
            "Smooth model / sky noise": (model, light),
            "Residual (σ)": (residual, {"cmap": "RdBu_r", "vmin": -5, "vmax": 5, "extent": edges}),
            "Subhalo significance (σ)": (significance.numpy(), {"cmap": "viridis", "vmin": 0, "extent": box}),
        }
        for axes, (label, (values, style)) in zip(panels, pictures.items(), strict=True):
            figure.colorbar(axes.imshow(values, origin="lower", **style), ax=axes)
            axes.set_title(label, fontsize=9, parse_math=False)
            axes.set(xlim=box[:2], ylim=box[2:])
    figure.supxlabel("arcsec", fontsize=9)
    return figure


def _painted(pixels: Pixels, cells: Cells, values: Tensor) -> np.ndarray:
    """[H, W] with each cell's value over its pixels, and NaN where the fit has no cell."""
    across, up = (
        ((axis - centre.mT).abs() < cells.side.mT / 2).float()
        for axis, centre in ((pixels.x, cells.x), (pixels.y, cells.y))
    )
    return ((up.mT * values) @ across / (up.mT @ across)).cpu().numpy()

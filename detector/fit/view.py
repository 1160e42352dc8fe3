"""A band as the fit sees it: placed in the lens's frame, and cut into cells.

The frame's axes and unit are the pixels of the first band, and its origin is the middle of that band's window.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import torch
from torch import Tensor

from detector.fit import light_errors
from detector.fit.cells import Cells, Pyramid
from detector.fit.settings import Detail
from detector.prepare.band import Band, blocks

_FARTHEST = 2.8
"""Einstein radii, beyond which no light is fitted."""
_COVERED = 2.0
"""Einstein radii within which all pixels are fitted. Where it is dark, that rules out models which light it."""


@dataclass(frozen=True)
class View:
    band: Band
    matrix: np.ndarray
    """[2, 3] from pixels about the middle of the window, and 1, to the frame."""
    turn_error: float
    """Radians, of that."""
    scales: np.ndarray
    """Of each group of `light_errors`."""
    supersampling: int
    """Rays along the side of a cell."""
    tolerance: float = 0.0
    """The fractional error of the arcs' model, such as a wrong PSF causes in a very bright lens."""

    @classmethod
    def of(
        cls, band: Band, first: Band, turn: np.ndarray, turn_error: float = 0.0, supersampling: int | None = None
    ) -> Self:
        """`turn` [2, 2] takes the band's axes to those of the `first`. The lens galaxies are made to coincide."""
        linear, have_galaxies = turn * band.pixel_scale / first.pixel_scale, band.has_galaxy and first.has_galaxy
        there, here = (one.foreground.centre if have_galaxies else one.expected for one in (first, band))
        rays = supersampling or (2 if band.pixel_scale < 0.07 else 3)
        return cls(band, np.column_stack([linear, there - linear @ here]), turn_error, light_errors.START, rays)

    @property
    def centre(self) -> complex:
        """Of its lens galaxy, or where that is expected."""
        return complex(self.to_frame(np.array(complex(*self.band.foreground.centre))))

    @property
    def arcsec(self) -> float:
        """In the frame's unit."""
        return self.pixel / self.band.pixel_scale

    @property
    def pixel(self) -> float:
        """The side of one of its pixels."""
        return math.sqrt(abs(np.linalg.det(self.matrix[:, :2])))

    def to_frame(self, places: np.ndarray) -> np.ndarray:
        """Of places x + iy."""
        (xx, xy, x), (yx, yy, y) = self.matrix
        return complex(xx, yx) * places.real + complex(xy, yy) * places.imag + complex(x, y)

    def from_frame(self, places: np.ndarray) -> np.ndarray:
        inverse = np.linalg.inv(np.vstack([self.matrix, [0, 0, 1]]))[:2]
        return replace(self, matrix=inverse).to_frame(places)

    @cached_property
    def grid(self) -> np.ndarray:
        """[H, W] x + iy of its pixels, in the frame."""
        y, x = (np.arange(side) - (side - 1) / 2 for side in self.band.image.shape)
        return self.to_frame(x + 1j * y[:, None])

    def tensor(self, values: object) -> Tensor:
        return torch.tensor(np.asarray(values), dtype=torch.float32, device=self.band.observation.image.device)

    def cells(self, centre: complex, radius: float, detail: Detail, tolerance: float = 0.0) -> Cells:
        """About a ring in the frame. The arcs' model may be wrong by the fraction `tolerance` without much cost."""
        band, radius, centre = self.band, radius / self.pixel, complex(self.from_frame(np.array(centre)))
        factor, weight = math.ceil(radius / detail.ring), band.weight
        if tolerance := max(tolerance, self.tolerance):
            weight = weight / (1 + weight * (tolerance * factor * band.seen[0].clip(min=0)) ** 2)
        pixels, shift = band.pixels(factor, weight), complex(*band.shift(factor))
        middle = (centre - shift) / factor
        x, y, size = self.tensor([[middle.real], [middle.imag], [radius / factor]])
        pyramid = Pyramid(pixels, x, y, size, _FARTHEST)
        if band.arcs.any():  # Where the model has light and the data have none, the fit must see it.
            arcs = torch.zeros_like(pixels.image)
            arcs[0, : pixels.shape[0], : pixels.shape[1]] = self.tensor(blocks(abs(band.arcs), factor) / factor**2)
            pyramid.also_for(Pyramid(replace(pixels, image=arcs), x, y, size, _FARTHEST))
        distance = (pixels.x[::4] + 1.5 - middle.real).hypot(pixels.y[::4, None] + 1.5 - middle.imag) * factor / radius
        pyramid.nearby = pyramid.nearby.where(
            pyramid.nearby > 4.5, 4 - (distance - 1).abs() * (0.5 + 0.5 * (distance > 1))
        )
        pairs = torch.arange(pixels.image[0].numel(), device=pixels.image.device).view_as(pixels.image)[:, ::2, ::2]
        priority = pyramid.merits(pairs.flatten(1), 2)[0]
        counts = (pyramid.nearby > 5 - _COVERED).sum(), (priority > 4.3).sum(), (priority > 8).sum()
        covered, seen, bright = torch.stack(counts).tolist()
        # A compact image could hide between the rays of a large cell, so the ring is split even where it is dark.
        count, ring = min(detail.cells[0], max(covered, 16)), round(0.4 * (radius / factor) ** 2)
        split = min(detail.cells[1], count, max(40, ring, seen // 3))
        cells = Cells.choose(pyramid, (count, split, min(detail.cells[2], 4 * split, max(80, bright))))

        places = torch.complex(cells.x[0], cells.y[0]).cpu().numpy() * factor + shift
        errors = (
            light_errors.foreground_errors(band, places.real, places.imag, radius)
            * self.scales[light_errors.GROUPS, None]
        )
        x, y = self.tensor([self.to_frame(places).real, self.to_frame(places).imag])[:, None]
        return replace(
            cells,
            x=x,
            y=y,
            side=cells.side * factor * self.pixel,
            galaxy_errors=self.tensor(errors)[None] * cells.root_weight,
        )

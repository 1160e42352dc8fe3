"""One image made ready for the evidence: galaxy subtracted, neighbours masked, noise whitened, in float64."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from detector.fit.cells import Cells, Pyramid
from detector.prepare.neighbours import Surroundings
from detector.prepare.pixels import Pixels
from simlens.observing.observation import Observation

_MOST = (560, 300, 450)
"""Blocks of 4², of 2² and of single pixels' fours: see `Cells.choose`. That is at most 2,810 cells."""
_MEASURABLE = 0.06
"""A smaller correlation, or error of the noise map, is within the error of measuring it."""


@dataclass(frozen=True)
class Cutout:
    """Positions are in pixels from the middle of the image."""

    observation: Observation
    """A batch of one, with the neighbours in its mask."""
    pixels: Pixels
    surroundings: Surroundings

    @classmethod
    def of(cls, masked: Observation, surroundings: Surroundings, arcs: Tensor | None = None) -> Self:
        """Given a model of the `arcs`, in the observation's unit, galaxy and noise are measured without them."""
        if arcs is None:
            return cls(masked, Pixels.of(masked), surroundings)
        rest = Pixels.of(replace(masked, image=masked.image - arcs))
        (height, width), (rows, columns) = rest.shape, rest.image.shape[1:]
        arcs = functional.pad(arcs / rest.unit, [0, columns - width, 0, rows - height])
        return cls(masked, replace(rest, image=rest.image + arcs.float()), surroundings)

    def centred(self, centre: Tensor) -> Self:
        """A lens galaxy gives the centre. Without one, it is `centre`."""
        return replace(self, pixels=replace(self.pixels, centre=centre)) if self.pixels.galaxy is None else self

    def refitted(self, arcs: Tensor) -> Self:
        """With galaxy and noise measured again without a model of the `arcs`, given in the units of `pixels`."""
        return self.of(self.observation, self.surroundings, arcs * self.pixels.unit).centred(self.pixels.centre)

    def with_turned_psf(self) -> Self:
        return replace(self, pixels=replace(self.pixels, psf=self.pixels.psf.rot90(1, (1, 2))))

    @property
    def pixel_scale(self) -> float:
        return float(self.pixels.pixel_scale)

    @property
    def background(self) -> np.ndarray:
        """[H, W] the subtracted galaxy and sky, in the observation's unit."""
        pixels, observation = self.pixels, self.observation
        if pixels.galaxy is None:
            return np.zeros(pixels.shape)
        galaxy, left = (
            plane[:, : pixels.shape[0], : pixels.shape[1]] * pixels.unit for plane in (pixels.galaxy, pixels.image)
        )
        return (galaxy + (observation.image - left - galaxy)[~observation.mask].median())[0].cpu().numpy()

    @cached_property
    def grid(self) -> tuple[np.ndarray, np.ndarray]:
        """x and y of every pixel."""
        x, y = np.meshgrid(*(np.arange(side) - (side - 1) / 2 for side in self.pixels.shape[::-1]))
        return x, y

    @cached_property
    def cells(self) -> Cells:
        """Single pixels where the arcs are bright, and blocks around them. The noise in `data` is independent."""
        pixels = self.pixels
        ring = *pixels.centre.unbind(1), pixels.centre.new_tensor([self.surroundings.einstein_radius])
        pyramid = Pyramid(pixels, *ring)
        blocks = min(_MOST[0], max(40, int((pyramid.nearby > 2.5).sum())), pyramid.nearby.numel())
        pairs = torch.arange(pixels.image[0].numel(), device=pixels.image.device).view_as(pixels.image)[:, ::2, ::2]
        priority = pyramid.merits(pairs.flatten(1), 2)[0]
        split = min(_MOST[1], blocks, max(20, int((priority > 6).sum()) // 3))
        counts = blocks, split, min(_MOST[2], 4 * split, max(20, int((priority > 11).sum())))
        cells = Cells.choose(pyramid, counts).to(pixels.image.device, torch.float64)

        scatter, correlation = float(pixels.scatter), float(pixels.correlation)
        covariance = torch.eye(cells.data.shape[1], dtype=torch.float64, device=pixels.image.device)
        if correlation > _MEASURABLE:
            # The cells' covariance is their response to a PSF shaped like the noise's autocorrelation.
            lags = correlation ** torch.arange(-3, 4, device=covariance.device).square()
            response = Cells.choose(Pyramid(replace(pixels, psf=lags.outer(lags)[None]), *ring), counts).blur[0]
            seen = cells.root_weight[0] > 0
            mixing = response / cells.root_weight.clamp(min=1e-20) * cells.side / cells.side.mT
            covariance = covariance.lerp(mixing.where(seen & seen[:, None], covariance), 0.95)
        if correlation > _MEASURABLE or abs(scatter - 1) > _MEASURABLE:
            covariance = covariance * scatter**2
        factor = torch.linalg.cholesky(covariance)

        def whitened(rows: Tensor) -> Tensor:
            return torch.linalg.solve_triangular(factor.mT, rows, upper=True, left=False).contiguous()

        return replace(
            cells, data=whitened(cells.data), blur=whitened(cells.blur), galaxy_errors=whitened(cells.galaxy_errors)
        )

    @cached_property
    def light(self) -> Tensor:
        """[P + V, P]: the data that unit brightness in each cell gives, then each error of the galaxy."""
        return torch.cat([self.cells.blur[0], self.cells.galaxy_errors[0]])

    @cached_property
    def overlaps(self) -> tuple[Tensor, Tensor]:
        """The products of the rows of `light` with each other, and with the data. No lens changes them."""
        return self.light @ self.light.mT, self.light @ self.cells.data[0]

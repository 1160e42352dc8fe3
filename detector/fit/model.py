"""A lens while it is being fitted: its bands, and the solution on their cells."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import zip_longest
from typing import Self, cast

import numpy as np
import torch
from torch import Tensor

from detector.fit import light_errors, macro
from detector.fit.anchor import Adaptive, Matched, mapped
from detector.fit.cells import Cells
from detector.fit.delaunay import Triangles
from detector.fit.mass import MassModel
from detector.fit.multiscale import Multiscale
from detector.fit.settings import Detail
from detector.fit.solution import Layer, Solution, traced
from detector.fit.view import View


@dataclass(frozen=True)
class Source:
    """One band's basis, and how it lies under the lens."""

    basis: Adaptive
    placed: Matched


@dataclass(frozen=True)
class Model:
    """A batch of one."""

    views: tuple[View, ...]
    solution: Solution
    detail: Detail

    @classmethod
    def laid(
        cls,
        views: Sequence[View],
        mass: MassModel,
        parameters: Tensor,
        detail: Detail,
        cells: Sequence[Cells] = (),
        old: Sequence[Source | None] = (),
    ) -> Self:
        """On new cells about the lens of `parameters`, unless they are given. Priors go on from `old` sources."""
        lens, layers = macro.LensParameters(parameters[0]), []
        ring = complex(*lens.centre.tolist()), float(lens.einstein_radius)
        for band, (view, given, source) in enumerate(zip_longest(views, cells, old)):
            some = view.cells(*ring, detail) if given is None else given
            waves = mass.wave_moves(parameters, some.x, some.y)
            rays = traced(some, waves, mass, parameters, band, view.supersampling)
            basis: Adaptive
            if source is not None:
                points = mapped(source.placed.matching, rays.flatten(2)).view_as(rays)
                basis = source.basis.chosen_for(points, some, _psf_area(view), detail.nodes)
            elif detail.regularisation == "best":
                basis = Multiscale.laid(rays, some, _psf_area(view), detail.nodes)
            else:
                basis = Triangles.laid(rays, some, detail.nodes, detail.regularisation)
            layers.append(Layer(some, waves, basis, view.supersampling))
        return cls(tuple(views), Solution(tuple(layers), mass, parameters), detail)

    @property
    def sources(self) -> list[Source]:
        pairs = zip(self.solution.layers, self.solution.lensed, strict=True)
        return [Source(cast("Adaptive", layer.basis), cast("Matched", lensed.placed)) for layer, lensed in pairs]

    @property
    def parameters(self) -> Tensor:
        return self.solution.parameters

    @property
    def mass(self) -> MassModel:
        return self.solution.mass

    @property
    def centre(self) -> complex:
        return complex(*self.solution.lens.centre[0].tolist())

    @property
    def radius(self) -> float:
        return float(self.solution.lens.einstein_radius)

    @property
    def pixel_scale(self) -> float:
        """Arcsec per unit of the frame."""
        return 1 / self.views[0].arcsec

    def at(self, mass: MassModel, parameters: Tensor) -> Self:
        """Another mass model, with the same cells and source priors."""
        return replace(self, solution=replace(self.solution, mass=mass, parameters=parameters))

    def optimised(self, steps: int = 8) -> Self:
        return replace(self, solution=self.solution.optimised(steps))

    def adapted(self, rounds: int = 1, patience: float = 1.0) -> Self:
        """With the priors of sources and foregrounds that the evidence prefers for this lens."""
        solution, views, layers = self.solution, [], []
        for view, layer, lensed, source in zip(self.views, solution.layers, solution.lensed, self.sources, strict=True):
            variances, nodes = lensed.inversion.variances(), lensed.prior.nodes
            amplitudes, left = (values[0, nodes:].cpu().numpy() for values in (lensed.solved[0], variances))
            power, measured = (np.bincount(light_errors.GROUPS, values) for values in (amplitudes**2, 1 - left))
            scales = (view.scales * np.sqrt((power + 0.5) / (measured.clip(min=0) + 0.5))).clip(*light_errors.LIMITS)
            errors = layer.cells.galaxy_errors * view.tensor(scales / view.scales)[light_errors.GROUPS, None]
            cells, basis = replace(layer.cells, galaxy_errors=errors), source.basis.learned(lensed, variances, patience)
            basis = basis.chosen_for(source.placed.points, cells, _psf_area(view), self.detail.nodes)
            views.append(replace(view, scales=scales))
            layers.append(replace(layer, cells=cells, basis=basis))
        model = replace(self, views=tuple(views), solution=replace(solution, layers=tuple(layers)))
        return model if rounds == 1 else model.adapted(rounds - 1, patience)

    def recut(self, views: Sequence[View], detail: Detail | None = None, same_cells: bool = False) -> Self:
        """With other `views` of the same bands, or in other `detail`."""
        detail, cells = detail or self.detail, [layer.cells for layer in self.solution.layers] if same_cells else []
        old = self.sources if detail.regularisation == self.detail.regularisation else []
        return self.laid(views, self.mass, self.parameters, detail, cells, old)

    def afresh(self) -> Self:
        """On the same cells, with sources whose priors have learned nothing."""
        return self.laid(
            self.views, self.mass, self.parameters, self.detail, [one.cells for one in self.solution.layers]
        )

    def landing(self, band: int, places: np.ndarray, supersampling: int = 1) -> Tensor:
        """[1, 2, R, n] of the rays through a band's pixels at `places` [n] of the frame."""
        view, mass = self.views[band], self.mass
        x, y = view.tensor([places.real, places.imag])[:, None]
        steps = (np.arange(supersampling) + 0.5) / supersampling - 0.5
        steps = view.to_frame((steps + 1j * steps[:, None]).reshape(-1, 1)) - view.to_frame(np.array(0j))
        amplitudes = self.parameters[:, macro.COUNT : macro.COUNT + mass.waves, None, None]
        waves = (amplitudes * mass.wave_moves(self.parameters, x, y)).sum(1)
        rays = x[:, None] + view.tensor(steps.real), y[:, None] + view.tensor(steps.imag)
        return mass.landing(self.parameters, *rays, band) + waves[:, :, None]

    def brightness(self, band: int, landing: Tensor) -> Tensor:
        """[n] of a band's source, at this lens's source-plane positions [2, n]."""
        source = self.sources[band]
        return source.basis.brightness(self.solution.lensed[band].source, mapped(source.placed.matching[0], landing))

    def fitted(self, band: int) -> np.ndarray:
        """[H, W] true on the pixels of a band that lie in its cells."""
        view, cells = self.views[band], self.solution.layers[band].cells
        places, sides = (
            view.from_frame(torch.complex(cells.x[0], cells.y[0]).cpu().numpy()),
            cells.side[0].cpu().numpy(),
        )
        rows, columns = (
            (abs(np.arange(side)[:, None] - (side - 1) / 2 - axis) < sides / view.pixel / 2).astype(np.float32)
            for side, axis in zip(view.grid.shape, (places.imag, places.real), strict=True)
        )
        return rows @ columns.T > 0

    @cached_property
    def pictures(self) -> list[np.ndarray]:
        """The lensed light of each band before the PSF, in the units of its image."""
        pictures = []
        for band, view in enumerate(self.views):
            picture, drawn = np.zeros_like(view.band.image), self.fitted(band)
            landing = self.landing(band, view.grid[drawn], view.supersampling)[0]
            picture[drawn] = self.brightness(band, landing.flatten(1)).view_as(landing[0]).mean(0).cpu().numpy()
            pictures.append(picture)
        return pictures

    def light_changes(self, band: int) -> np.ndarray:
        """The amplitude of each of `light_errors`, as it was before its group was scaled."""
        lensed = self.solution.lensed[band]
        return lensed.solved[0][0, lensed.prior.nodes :].cpu().numpy() * self.views[band].scales[light_errors.GROUPS]

    def with_arcs(self) -> tuple[View, ...]:
        """The views, with this model's arcs."""
        pairs = zip(self.views, self.pictures, strict=True)
        return tuple(replace(view, band=replace(view.band, arcs=view.band.blur(picture))) for view, picture in pairs)


def _psf_area(view: View) -> float:
    """In pixels."""
    return float(1 / np.square(view.band.noise.whitened(view.band.psf)).sum())

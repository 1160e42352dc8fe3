"""All the mass of a lens as one vector with a Gaussian prior. Lengths are in pixels.

The vector is the power law of `detector.fit.macro`, then the amplitudes of any waves, then x, y and a turn for each
band after the first, and then a strength, x and y for each clump. Waves are multipoles and ripples: they move rays in
proportion to their amplitudes.
"""

from dataclasses import dataclass, replace
from typing import Protocol, Self

import torch
from torch import Tensor
from torch.nn import functional

from detector.fit import macro, ripples
from simlens.runtime.constants import constant

MULTIPOLES = slice(macro.COUNT, macro.COUNT + 6)
RIPPLES = slice(MULTIPOLES.stop, MULTIPOLES.stop + ripples.COUNT)
LAST, BEFORE_LAST = slice(-3, None), slice(-3)
"""Of the vector: its last clump, and all before that."""
STRENGTH, PLACE = -3, slice(-2, None)
"""Of that clump."""
SLOPES = (1.32, 2.68)
"""That can be traced."""
_NUDGES = (0.01, 0.05, 0.05)
"""For a clump's finite differences."""


class Clump(Protocol):
    """A kind of compact mass."""

    def deflection(self, clumps: Tensor, x: Tensor, y: Tensor) -> Tensor:
        """[B, 2, n] at rays [B, n], for a strength, x and y [B, 3]."""

    def confined(self, clumps: Tensor) -> Tensor:
        """The nearest allowed values."""


class Companion:
    """A luminous galaxy as a singular isothermal sphere. Its strength is its Einstein radius."""

    def deflection(self, clumps: Tensor, x: Tensor, y: Tensor) -> Tensor:
        offset = torch.stack([x, y], 1) - clumps[:, PLACE, None]
        return offset * (clumps[:, STRENGTH, None, None] / (offset.square().sum(1, keepdim=True) + 1e-6).sqrt())

    def confined(self, clumps: Tensor) -> Tensor:
        return clumps.maximum(constant((0, -torch.inf, -torch.inf), clumps))


@dataclass(frozen=True)
class MassModel:
    """What the vector's entries are, and their prior."""

    mean: Tensor
    """[B or 1, K]."""
    width: Tensor
    waves: int = 0
    bands: int = 1
    clumps: tuple[Clump, ...] = ()

    @property
    def smooth_count(self) -> int:
        """The entries before the clumps."""
        return self.mean.shape[1] - 3 * len(self.clumps)

    def band_offset(self, band: int) -> slice:
        """Its x and y, and the small angle by which it turns about the prior's centre."""
        start = macro.COUNT + self.waves + 3 * (band - 1)
        return slice(start, start + 3)

    def with_clump(self, clump: Clump, mean: Tensor, width: Tensor) -> Self:
        mean, width = (
            torch.cat([old, new.expand(len(old), 3)], 1) for old, new in ((self.mean, mean), (self.width, width))
        )
        return replace(self, mean=mean, width=width, clumps=(*self.clumps, clump))

    def without_clump(self) -> Self:
        return replace(self, mean=self.mean[:, BEFORE_LAST], width=self.width[:, BEFORE_LAST], clumps=self.clumps[:-1])

    def each_clump(self, parameters: Tensor) -> list[tuple[Clump, Tensor]]:
        """Each kind, with its part [B, 3] of `parameters`."""
        return list(zip(self.clumps, parameters[:, self.smooth_count :].unflatten(1, (-1, 3)).unbind(1), strict=True))

    def confined(self, parameters: Tensor) -> Tensor:
        clumps = [kind.confined(values) for kind, values in self.each_clump(parameters)]
        return torch.cat([parameters[:, : self.smooth_count], *clumps], 1)

    def wave_moves(self, parameters: Tensor, x: Tensor, y: Tensor) -> Tensor:
        """[B, waves, 2, P]: how rays [B, P] move per unit of each wave. That hardly depends on the lens."""
        moves = macro.multipole_moves(parameters[:, : macro.COUNT + min(self.waves, 6)], x, y)
        if self.waves <= 6:
            return moves
        lens = macro.LensParameters(parameters)
        shapes = ripples.deflections(x - lens.centre[:, :1], y - lens.centre[:, 1:], lens.einstein_radius)
        return torch.cat([moves, -shapes], 1)

    def landing(self, parameters: Tensor, x: Tensor, y: Tensor, band: int = 0, terms: int = 8) -> Tensor:
        """[B, 2, R, P] source-plane positions of a band's rays [B, R, P], without the waves."""
        x, y = self._shifted(parameters, x, y, band)
        landing = macro.trace(parameters, x, y, terms)
        for kind, values in self.each_clump(parameters):
            landing = landing - kind.deflection(values, x.flatten(1), y.flatten(1)).view_as(landing)
        return landing

    def linearised(self, parameters: Tensor, x: Tensor, y: Tensor, waves: Tensor, band: int) -> tuple[Tensor, Tensor]:
        """`landing` of rays [B, P], as [B, 2, P], and how they move per unit of each parameter, [B, K, 2, P]."""
        x, y = (axis[:, 0] for axis in self._shifted(parameters, x[:, None], y[:, None], band))
        landing, main = macro.linearised(parameters, x, y)
        nudges, clumps = constant(_NUDGES, x), []
        for kind, values in self.each_clump(parameters):
            nudged = (values[:, None] + torch.cat([nudges.diag(), -nudges.diag(), 0 * nudges[None]])).flatten(0, 1)
            pulls = kind.deflection(nudged, *(axis.repeat_interleave(7, 0) for axis in (x, y))).unflatten(0, (-1, 7))
            landing = landing - pulls[:, 6]
            clumps.append((pulls[:, 3:6] - pulls[:, :3]) / (2 * nudges[:, None, None]))
        offsets = x.new_zeros(len(x), 3 * self.bands - 3, 2, x.shape[1])
        if band:
            # To move an image is to move all the mass the other way, and the source with it.
            shift = torch.eye(2, device=x.device)[..., None] - main[:, macro.CENTRE] - sum(one[:, 1:] for one in clumps)
            plus, cross = parameters[:, macro.SHEAR].unbind(1)  # The shear is about the origin, not about the centre.
            shift = shift - torch.stack([plus, cross, cross, -plus], 1).view(-1, 2, 2, 1)
            across, up = (axis - self.mean[:, macro.CENTRE][:, i, None] for i, axis in enumerate((x, y)))
            turn = shift[:, 1:] * across[:, None, None] - shift[:, :1] * up[:, None, None]
            offsets = functional.pad(
                torch.cat([shift, turn], 1), [0, 0, 0, 0, 3 * band - 3, 3 * (self.bands - band - 1)]
            )
        return landing, torch.cat([main, waves.expand(len(x), -1, -1, -1), offsets, *clumps], 1)

    def _shifted(self, parameters: Tensor, x: Tensor, y: Tensor, band: int) -> tuple[Tensor, Tensor]:
        if not band:
            return x, y
        across, up, angle = parameters[:, self.band_offset(band), None, None].unbind(1)
        centre = torch.complex(*self.mean[:, macro.CENTRE, None, None].unbind(1))
        moved = (torch.complex(x, y) - centre) * (1j * angle).exp() + centre
        return moved.real + across, moved.imag + up

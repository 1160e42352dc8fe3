"""Smooth departures from an elliptical power law that multipoles of orders 1, 3 and 4 cannot make.

With u = r / θ_E, each has the potential θ_E² u ln^k(u) cos(mφ) / m², or the same with a sine. Its convergence at the
ring is then about half its amplitude. k = 0 gives isothermal multipoles. k = 1 makes them change with radius, which
for m = 2 is a twist or a gradient of the ellipticity.
"""

import torch
from torch import Tensor

from simlens.runtime.constants import constant

MODES = ((0, 5), (0, 6), (1, 1), (1, 2), (1, 3), (1, 4), (1, 5), (1, 6), (2, 2))
"""k and m. Amplitudes are those of the cosines, then of the sines."""
COUNT = 2 * len(MODES)
_CORE = 0.2
"""Einstein radii, within which the logarithm levels off."""


def deflections(x: Tensor, y: Tensor, einstein_radius: Tensor) -> Tensor:
    """[B, COUNT, 2, P] per unit amplitude, at offsets [B, P] from lenses of `einstein_radius` [B]."""
    power, order = (constant(column, x)[:, None] for column in zip(*MODES, strict=True))
    radius, angle = einstein_radius[:, None, None], torch.atan2(y, x)[:, None]
    squared = (x * x + y * y)[:, None] / radius**2
    log = (squared + _CORE**2).log() / 2
    lower = torch.where(power == 2, log, 1)
    level = torch.where(power == 0, 1, lower * log)
    radial, tangential = (level + power * lower * squared / (squared + _CORE**2)) / order**2, level / order
    cos, sin = (order * angle).cos(), (order * angle).sin()
    outward, around = torch.cat([radial * cos, radial * sin], 1), torch.cat([-tangential * sin, tangential * cos], 1)
    across, up = radius * angle.cos(), radius * angle.sin()
    return torch.stack([outward * across - around * up, outward * up + around * across], 2)

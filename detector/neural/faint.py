"""Ordering the images in which the ResNet sees nothing.

The ResNet learns only from subhaloes within reach, so it scores a blind lens as low as a sensitive one that
is clearly smooth, although only the second is evidence against a subhalo. A linear head that learns from
subhaloes however faint puts them in order. It never moves a score across `CEILING`, nor changes one above it.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from detector.fit.matched_filter import SIZE, SPACING
from detector.neural.features import STATISTICS, Features

CEILING = 0.5
_STRENGTHS = (0.0005, 0.003, 0.02)
"""M_max / (π Σ_crit θ_E²) of a light halo with each template's size. Multiples up to 16 are tried too."""


class FaintHead(nn.Linear):
    """From `evidence` to the logit that there is a subhalo on the arcs."""

    def __init__(self) -> None:
        super().__init__(STATISTICS + 4, 1)

    def reordered(self, logits: Tensor, features: Features) -> Tensor:
        """The ResNet's `logits`, with those below `CEILING` replaced, continuously."""
        doubt = functional.softplus(-self(evidence(logits, features))[:, 0])
        return torch.where(logits < CEILING, CEILING + 3 * doubt * (logits - CEILING).expm1(), logits)


def evidence(logits: Tensor, features: Features) -> Tensor:
    """[B, STATISTICS + 4]: adds the logit, the share of haloes out of reach, their sum, and a linear Bayes factor."""
    axis = (torch.arange(SIZE, device=logits.device) - (SIZE - 1) / 2) * SPACING
    ring = (torch.hypot(axis, axis[:, None]) - 1).abs() < 0.4
    strengths = logits.new_tensor([1, 2, 4, 8, 16])[:, None, None] * logits.new_tensor(_STRENGTHS)[:, None]
    expected = (features.log_reach[:, None, :, ring].exp() * strengths).clamp(max=7)
    hidden = (expected < 3).float().mean((1, 2, 3))
    log_ratios = (expected * features.significance[:, None, :, ring] - expected**2 / 2).flatten(1)
    bayes = log_ratios.logsumexp(1) - math.log(log_ratios.shape[1])
    columns = logits / 2, 2 * hidden - 1, (logits.exp() + hidden / 2).log(), bayes.asinh()
    return torch.cat([features.statistics, torch.stack(columns, 1)], 1)

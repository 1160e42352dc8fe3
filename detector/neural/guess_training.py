"""What the guesser learns from."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from detector.fit import macro
from detector.fit.guess import thumbnail
from detector.fit.pixels import Pixels
from detector.neural.lightning_fit import Examples
from simlens.generator import MockGenerator
from simlens.runs import Arrays

_MIRROR = {False: ([0, 1, 2, 3, 4, 5, 6, 7], [3, 4, 7]), True: ([0, 1, 2, 3, 5, 4, 6, 7], [2, 6])}
"""How a mirroring reorders the lens parameters, and which of them it negates."""


def examples(generator: MockGenerator, indices: range) -> Arrays:
    """Thumbnails, and their true lenses in standard deviations from the prior's mean."""
    mocks = generator(indices)
    pixels = Pixels.of(mocks.observation)
    mean, width = macro.prior(pixels.pixel_scale.cpu(), 0)
    truth = macro.as_parameters(mocks.scene.lens, generator.instrument.pixel_scale)
    return {"thumbnail": thumbnail(pixels).half().cpu().numpy(), "lens": ((truth - mean) / width).numpy()}


def mirror(batch: Examples, diagonal: bool) -> Examples:
    order, negated = _MIRROR[diagonal]
    lens = batch["lens"][:, order]
    lens[:, negated] *= -1
    return {"thumbnail": batch["thumbnail"].mT if diagonal else batch["thumbnail"].flip(-1), "lens": lens}


def loss(network: nn.Module, batch: Examples) -> Tensor:
    """Errors in the parameters, and above all in where they send the rays on the Einstein ring."""
    guess, truth = network(batch["thumbnail"]).float(), batch["lens"]
    mean, width = macro.prior(torch.ones_like(truth[:, 0]), 0)
    lens = macro.as_lens(mean + width * truth)[:, None, None]
    angle = torch.arange(16, device=truth.device) * math.pi / 8
    ring = lens.x + lens.einstein_radius * angle.cos(), lens.y + lens.einstein_radius * angle.sin()
    miss = macro.trace(mean + width * guess, *ring) - macro.trace(mean + width * truth, *ring)
    miss = (miss - miss.mean(3, keepdim=True)) / 0.02
    return functional.smooth_l1_loss(guess, truth, beta=0.2) + functional.smooth_l1_loss(miss, 0 * miss, beta=0.2) / 3

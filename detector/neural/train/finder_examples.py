"""What the lens finder learns from."""

import math

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from detector.fit import macro
from detector.fit.guess import GUESSES, thumbnail
from detector.neural.networks import Examples
from detector.neural.train.images import TrainingImages
from detector.prepare.pixels import Pixels
from simlens.runtime.shards import Arrays
from simlens.sources.library import Split

_MIRROR = {False: ([0, 1, 2, 3, 4, 5, 6, 7], [3, 4, 7]), True: ([0, 1, 2, 3, 5, 4, 6, 7], [2, 6])}
"""How a mirroring reorders the lens parameters, and which of them it negates."""


def examples(images: TrainingImages, device: torch.device, split: Split, rows: range) -> Arrays:
    """Thumbnails, and their true lenses in standard deviations from the prior's mean."""
    drawn = images.draw("finder", split, np.array(rows), device)
    pixels = Pixels.of(drawn.observation)
    mean, width = macro.prior(pixels.pixel_scale.cpu(), 0)
    truth = macro.as_parameters(drawn.lens.to("cpu"), float(pixels.pixel_scale[0]))
    return {"thumbnail": thumbnail(pixels).half().cpu().numpy(), "lens": ((truth - mean) / width).numpy()}


def mirror(batch: Examples, diagonal: bool) -> Examples:
    order, negated = _MIRROR[diagonal]
    lens = batch["lens"][:, order]
    lens[:, negated] *= -1
    return {"thumbnail": batch["thumbnail"].mT if diagonal else batch["thumbnail"].flip(-1), "lens": lens}


def loss(network: nn.Module, batch: Examples) -> Tensor:
    """Errors in the parameters, and above all in where they send the rays on the Einstein ring.

    The first guess always counts. Of the others mostly the best does, so they spread over the rival solutions.
    """
    guesses, truth = network(batch["thumbnail"]).float(), batch["lens"][:, None]
    mean, width = macro.prior(torch.ones_like(truth[:1, 0, 0]), 0)
    lenses = mean + width * torch.cat([truth, guesses], 1)
    true_lens = macro.as_lens(lenses[:, 0].detach().repeat_interleave(1 + GUESSES, 0))[:, None, None]
    angle = torch.arange(16, device=truth.device) * math.pi / 8
    ring = true_lens.x + true_lens.einstein_radius * angle.cos(), true_lens.y + true_lens.einstein_radius * angle.sin()
    rays = macro.trace(lenses.flatten(0, 1), *ring).unflatten(0, (-1, 1 + GUESSES))
    miss = rays[:, 1:] - rays[:, :1]
    errors = _huber(guesses - truth) + _huber((miss - miss.mean(-1, keepdim=True)) / 0.02) / 3
    return (errors[:, 0] + errors[:, 1:].amin(1) / 2 + errors[:, 1:].mean(1) / 20).mean()


def _huber(errors: Tensor) -> Tensor:
    return functional.smooth_l1_loss(errors, torch.zeros_like(errors), reduction="none", beta=0.2).flatten(2).mean(2)

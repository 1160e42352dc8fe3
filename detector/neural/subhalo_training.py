"""What the ResNet learns from: blind fits of mocks, labelled by whether they hold a subhalo within reach."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from detector.fit.guess import LensFinder
from detector.fit.smooth import FitSettings
from detector.neural.faint import evidence
from detector.neural.features import SCALES, Features, extract, map_coordinates
from detector.neural.lightning_fit import Examples
from detector.neural.resnet import ResNet50
from simlens.generator import MockGenerator, Mocks
from simlens.halo_field import AngularHaloes
from simlens.runs import Arrays

_FAINTEST = 3.0
"""An image whose subhaloes all fall below this expected significance has no clear label, and is left out."""


def examples(generator: MockGenerator, indices: range, finder: LensFinder, fit: FitSettings) -> Arrays:
    """Maps, statistics and labels. The truth decides the label and whether an image is kept, nothing else."""
    mocks = generator(indices)
    features = extract(mocks.observation.to(generator.renderer.device, torch.float32), finder, fit).to("cpu")
    assert mocks.scene.subhaloes is not None
    label = mocks.scene.subhaloes.count > 0
    keep = ~features.failed & (~label | (_expected_significance(mocks, features) > _FAINTEST))
    columns = {"maps": features.maps.half(), "statistics": features.statistics, "label": label}
    return {key: values[keep].numpy() for key, values in columns.items()}


@torch.no_grad()
def faint_examples(
    generator: MockGenerator, indices: range, finder: LensFinder, fit: FitSettings, network: ResNet50
) -> Arrays:
    """For the `FaintHead`: every image, whether its subhalo is within reach or not."""
    mocks = generator(indices)
    features = extract(mocks.observation.to(generator.renderer.device, torch.float32), finder, fit)
    assert mocks.scene.subhaloes is not None
    inputs, label = evidence(network.logits(features), features).cpu(), mocks.scene.subhaloes.count > 0
    keep = ~features.failed.cpu() & inputs.isfinite().all(1)
    return {"evidence": inputs[keep].numpy(), "label": label[keep].numpy()}


def faint_loss(head: nn.Module, batch: Examples) -> Tensor:
    return functional.binary_cross_entropy_with_logits(head(batch["evidence"])[:, 0], batch["label"])


def mirror(batch: Examples, diagonal: bool) -> Examples:
    return batch | {"maps": batch["maps"].mT if diagonal else batch["maps"].flip(-1)}


def loss(network: nn.Module, batch: Examples) -> Tensor:
    return functional.binary_cross_entropy_with_logits(network(batch["maps"], batch["statistics"]), batch["label"])


def _expected_significance(mocks: Mocks, features: Features) -> Tensor:
    """[B] of each image's strongest subhalo, read from the reach of the templates nearest to it in size."""
    assert mocks.scene.subhaloes is not None
    haloes = AngularHaloes.of(mocks.scene.subhaloes, mocks.scene.geometry).to("cpu", torch.float32)
    if not haloes.x.numel():
        return torch.zeros(len(haloes))
    pixel = mocks.observation.pixel_scale.cpu().float()[:, None]
    radius = features.parameters[:, :1].exp() * pixel
    place = map_coordinates(features.parameters, haloes.x / pixel, haloes.y / pixel)[:, None]
    log_reach = functional.grid_sample(features.log_reach, place, padding_mode="border", align_corners=False)[:, :, 0]
    step = ((haloes.scale / radius).log() - np.log(SCALES[0])) / np.log(SCALES[1] / SCALES[0])
    small, middle, large = log_reach.unbind(1)
    at_scale = torch.where(step < 1, small.lerp(middle, step.clamp(min=0)), middle.lerp(large, step - 1))
    return (at_scale.exp() * haloes.strength / radius**2).amax(1)

"""The two ResNet-50s. Each says what it reads of an image, and gives the logit that there is a subhalo."""

from dataclasses import dataclass
from typing import Literal, Self

import torch
from torch import Tensor, nn
from torch.nn import functional
from torchvision.models.resnet import Bottleneck, resnet50

from detector.neural.features import MAPS, log_odds_in
from detector.neural.staged_fit import SUMMARY, StagedFit
from detector.prepare.pixels import Pixels
from simlens.observing.observation import Observation
from simlens.runtime.batch import Batch

Examples = dict[str, Tensor]
Input = Literal["residuals", "pixels"]
_FOUND = 16


class ResidualNetwork(nn.Module):
    """Reads the smooth fit's maps, with its statistics joining at the head. `width` = 64 is torchvision's size.

    Only a suspect has maps worth reading, so the trunk skips every other image. The score is a soft minimum of
    the matched filter's corrected Bayes factor, which noise limits, and of how far the fit can be trusted.
    """

    picture = "maps"
    tail_weight = 6.0
    """Of the loss on smooth lenses that score high: one in 10,000 of them sets the threshold."""

    def __init__(self, width: int) -> None:
        super().__init__()
        channels = 4 * width
        layers: list[nn.Module] = [nn.Conv2d(MAPS, channels, 4, 2, 1, bias=False), nn.BatchNorm2d(channels), nn.ReLU()]
        for stage, blocks in enumerate((3, 4, 6, 3)):
            planes, stride = width * 2**stage, 2 if stage else 1
            shortcut = nn.Sequential(nn.Conv2d(channels, 4 * planes, 1, stride, bias=False), nn.BatchNorm2d(4 * planes))
            layers.append(Bottleneck(channels, planes, stride, shortcut))
            channels = 4 * planes
            layers += [Bottleneck(channels, planes) for _ in range(blocks - 1)]
        for layer in layers:
            if isinstance(layer, Bottleneck):
                nn.init.zeros_(layer.bn3.weight)  # Every block starts as the identity, which speeds early training.
        self.trunk, self.found = nn.Sequential(*layers), nn.Sequential(nn.Dropout(0.3), nn.Linear(2 * channels, _FOUND))
        hidden = [layer for n in (_FOUND + SUMMARY, 96) for layer in (nn.Linear(n, 96), nn.SiLU(), nn.Dropout(0.1))]
        self.head = nn.Sequential(*hidden, nn.Linear(96, 2))

    @staticmethod
    def inputs(fits: StagedFit) -> Examples:
        """`maps` has a row for each suspect only."""
        maps = fits.features.maps[fits.suspect]
        return {"summary": fits.summary, "suspect": fits.suspect, "maps": maps.half()}

    def forward(self, batch: Examples) -> Tensor:
        layers = self.trunk(batch["maps"].float().contiguous(memory_format=torch.channels_last))
        found = self.found(torch.cat([layers.amax((2, 3)), layers.mean((2, 3))], 1) / 8)
        # Row 0 is for the other images. Indexing with the mask itself would make the host wait for a GPU.
        found = functional.pad(found, [0, 0, 1, 0])[batch["suspect"].cumsum(0) * batch["suspect"]]
        correction, trust = self.head(torch.cat([found, batch["summary"]], 1)).float().unbind(1)
        return -torch.logaddexp(1 - 0.8 * log_odds_in(batch["summary"]) - correction / 3, -2 - trust)


class PixelNetwork(nn.Module):
    """torchvision's ResNet-50 on the image itself. A `width` under 64 narrows the middle of each block."""

    picture = "image"
    tail_weight = 0.0

    def __init__(self, width: int) -> None:
        super().__init__()
        self.resnet = resnet50(num_classes=2, width_per_group=width, zero_init_residual=True)
        self.resnet.conv1 = nn.Conv2d(1, 64, 7, 2, 3, bias=False)

    @staticmethod
    def inputs(observation: Observation) -> Examples:
        """`image` is asinh of each pixel's S/N, once any lens galaxy is subtracted."""
        return {"image": observation.grouped(observation.has_lens_light, _Picture.of).image.half()}

    def forward(self, batch: Examples) -> Tensor:
        images = batch["image"].float().contiguous(memory_format=torch.channels_last)
        logits = torch.cat([self.resnet(some) for some in images.split(len(images) if self.training else 64)])
        return logits[:, 1] - logits[:, 0]


@dataclass(frozen=True)
class _Picture(Batch):
    image: Tensor

    @classmethod
    def of(cls, observation: Observation) -> Self:
        pixels = Pixels.of(observation)
        return cls((pixels.image * pixels.weight.sqrt() / 3).asinh()[:, None])


Network = ResidualNetwork | PixelNetwork
NETWORKS: dict[Input, type[Network]] = {"residuals": ResidualNetwork, "pixels": PixelNetwork}

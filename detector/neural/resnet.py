"""A 50-layer ResNet of any width that reads the fit's maps, with the fit's statistics joining at the head."""

import torch
from torch import Tensor, nn
from torchvision.models.resnet import Bottleneck

from detector.neural.features import MAPS, STATISTICS, Features


class ResNet50(nn.Module):
    """Gives the logit that an image holds a subhalo. `width` = 64 is torchvision's size."""

    def __init__(self, width: int) -> None:
        super().__init__()
        layers: list[nn.Module] = [
            nn.Conv2d(MAPS, 2 * width, 4, 2, 1, bias=False),
            nn.BatchNorm2d(2 * width),
            nn.ReLU(),
        ]
        channels = 2 * width
        for stage, blocks in enumerate((3, 4, 6, 3)):
            planes, stride = width * 2**stage, 2 if stage else 1
            shortcut = nn.Sequential(nn.Conv2d(channels, 4 * planes, 1, stride, bias=False), nn.BatchNorm2d(4 * planes))
            layers.append(Bottleneck(channels, planes, stride, shortcut))
            channels = 4 * planes
            layers += [Bottleneck(channels, planes) for _ in range(blocks - 1)]
        for layer in layers:
            if isinstance(layer, Bottleneck):
                nn.init.zeros_(layer.bn3.weight)  # Every block starts as the identity, which speeds early training.
        self.trunk = nn.Sequential(*layers)
        self.summary = nn.Linear(2 * channels, 16)
        self.head = nn.Sequential(
            nn.Linear(16 + STATISTICS, 96), nn.SiLU(), nn.Linear(96, 96), nn.SiLU(), nn.Linear(96, 1)
        )

    def forward(self, maps: Tensor, statistics: Tensor) -> Tensor:
        found = self.trunk(maps.contiguous(memory_format=torch.channels_last))
        summary = self.summary(torch.cat([found.amax((2, 3)), found.mean((2, 3))], 1) / 8)
        return self.head(torch.cat([summary, statistics], 1))[:, 0]

    def logits(self, features: Features) -> Tensor:
        """[B] for any number of images, in bounded memory."""
        return torch.cat([self(part.maps, part.statistics) for part in features.split(64)])

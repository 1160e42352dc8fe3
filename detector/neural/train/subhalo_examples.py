"""What the ResNets learn from. The truth decides an image's label, and nothing else."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from detector.neural.networks import Examples, Network, PixelNetwork, ResidualNetwork
from detector.neural.staged_fit import StagedFitter
from detector.neural.train.images import TrainingImages
from simlens.runtime.shards import Arrays
from simlens.sources.library import Split


def fitted_examples(
    images: TrainingImages, fitter: StagedFitter, device: torch.device, split: Split, rows: range
) -> Arrays:
    """One shard for `FittedExamples`: the images are fitted blind, as they will be in use."""
    observation, label = images.labelled(split, np.array(rows), device)
    return as_arrays(ResidualNetwork.inputs(fitter(observation)) | {"label": label})


def as_arrays(examples: Examples) -> Arrays:
    return {key: values.cpu().numpy() for key, values in examples.items()}


@dataclass(frozen=True)
class FittedExamples:
    """What the residual network reads. Fits cost more than the network does, so they are made once and kept."""

    arrays: Arrays

    def __len__(self) -> int:
        return len(self.arrays["label"])

    def batch(self, rows: np.ndarray, device: torch.device) -> Examples:
        maps = self._map_rows[rows[self.arrays["suspect"][rows]]]
        return {key: torch.from_numpy(v[maps if key == "maps" else rows]).to(device) for key, v in self.arrays.items()}

    @cached_property
    def _map_rows(self) -> np.ndarray:
        return self.arrays["suspect"].cumsum() - 1


@dataclass(frozen=True)
class PixelExamples:
    """What the pixel network reads. Images are drawn or read again in every epoch, so millions need no memory."""

    images: TrainingImages
    split: Split
    count: int

    def __len__(self) -> int:
        return self.count

    def batch(self, rows: np.ndarray, device: torch.device) -> Examples:
        observation, label = self.images.labelled(self.split, rows, device)
        return PixelNetwork.inputs(observation) | {"label": label}


def mirror(batch: Examples, diagonal: bool) -> Examples:
    return {key: (v.mT if diagonal else v.flip(-1)) if v.ndim == 4 else v for key, v in batch.items()}


def loss(network: Network, batch: Examples) -> Tensor:
    """Cross-entropy, and for smooth lenses also its square, with the network's own weight."""
    label = batch["label"].float()
    entropy = functional.binary_cross_entropy_with_logits(network(batch).float(), label, reduction="none")
    return (entropy + network.tail_weight * (1 - label) * entropy**2).mean()

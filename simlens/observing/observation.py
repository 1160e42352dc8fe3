"""What a telescope delivers, mock or real: the only thing that a detector sees."""

from dataclasses import dataclass, replace
from typing import Self

from torch import Tensor

from simlens.runtime.batch import Batch


@dataclass(frozen=True)
class Observation(Batch):
    """A batch of B cutouts of one size. x runs along the last array axis."""

    image: Tensor
    """[B, H, W] in any flux unit; finite everywhere."""
    noise: Tensor
    """[B, H, W] standard deviation in the image's unit; finite and positive everywhere."""
    psf: Tensor
    """[B, k, k] with k odd, summing to 1, at the image's pixel scale."""
    mask: Tensor
    """[B, H, W] true where a pixel is to be ignored."""
    pixel_scale: Tensor
    """[B] arcsec."""
    z_lens: Tensor
    z_source: Tensor
    has_lens_light: Tensor
    """[B] true where the lens galaxy's own light is still in the image."""

    def cropped(self, size: int) -> Self:
        """No more than `size` pixels a side, with the same middle."""
        up, across = (max(0, side - size + 1) // 2 for side in self.image.shape[1:])
        window = ..., slice(up, -up or None), slice(across, -across or None)
        return replace(self, image=self.image[window], noise=self.noise[window], mask=self.mask[window])

"""The one preparation of a raw cutout, which every command and every detector shares."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from detector.prepare.neighbours import Surroundings
from detector.prepare.pixels import Pixels
from simlens.lens_table import LensImage, LensRow
from simlens.observing.identity import identity
from simlens.observing.observation import Observation
from simlens.runtime.devices import full_precision, map_chunks

Place = tuple[float, float]
"""x and y in pixels from the middle of the image."""
_CHUNK = 8


@dataclass(frozen=True)
class Hints:
    """What is known of a lens beforehand."""

    einstein_radius: float | None = None
    """Arcsec."""
    centre: Place | None = None
    satellite: Place | None = None
    images: tuple[Place, ...] = ()
    """Two or more images of one point of the source."""
    sky_axes: np.ndarray | None = None
    """The rotation from x and y to east and north."""


@dataclass(frozen=True)
class PreparedCutouts:
    """A batch of images, with the light that does not belong to the lensed source picked out."""

    observation: Observation
    """As it was given."""
    foreign: Tensor
    """[B, H, W] true on neighbours, satellites and other sources' arcs."""
    surroundings: Sequence[Surroundings] = ()

    @property
    def masked(self) -> Observation:
        return replace(self.observation, mask=self.observation.mask | self.foreign)


def load_row(row: LensRow) -> tuple[Observation, Hints]:
    """The image of a lens table's row, and what the row says about it."""
    image = row.read()
    return image.observation, hints_of(row, image)


def hints_of(row: LensRow, image: LensImage) -> Hints:
    """What a row says about the `image` that it read."""
    (height, width), (left, top) = image.observation.image.shape[1:], image.corner

    def from_middle(pixel: Place) -> Place:
        return pixel[0] - left - (width - 1) / 2, pixel[1] - top - (height - 1) / 2

    centre, satellite = (pixel and from_middle(pixel) for pixel in (row.lens_pixel, row.satellite_pixel))
    images = tuple(map(from_middle, row.image_pixels or ()))
    return Hints(row.einstein_radius, centre, satellite, images=images, sky_axes=image.sky_axes)


def identity_of(cutout: Observation) -> str:
    """Of a batch of one: see `simlens.observing.identity`."""
    return identity("image", float(cutout.z_lens), float(cutout.z_source), cutout.image.cpu().numpy().tobytes())


@full_precision()
def prepare(observation: Observation, hints: Sequence[Hints] | None = None) -> PreparedCutouts:
    """Find the foreign light in each image. The work is done on the host, so every device gets the same masks."""
    hints, host = hints or [Hints()] * len(observation), observation.to("cpu")

    def of_chunk(rows: list[int]) -> list[Surroundings]:
        pixels = Pixels.of(host[rows])
        return [_surroundings(pixels[place], hints[row]) for place, row in enumerate(rows)]

    kinds = (np.flatnonzero(host.has_lens_light.numpy() == kind).tolist() for kind in (False, True))
    chunks = [rows[start : start + _CHUNK] for rows in kinds for start in range(0, len(rows), _CHUNK)]
    results = zip(chunks, map_chunks(of_chunk, chunks, host.image.device), strict=True)
    found = {row: one for rows, some in results for row, one in zip(rows, some, strict=True)}
    surroundings = [found[row] for row in range(len(host))]
    masks = np.stack([one.mask for one in surroundings])
    margins = [((side - kept) // 2,) * 2 for side, kept in zip(host.mask.shape, masks.shape, strict=True)]
    foreign = torch.from_numpy(np.pad(masks, margins)).to(observation.mask.device)
    return PreparedCutouts(observation, foreign, surroundings)


def _surroundings(pixels: Pixels, hints: Hints) -> Surroundings:
    if hints.centre is not None:
        pixels = replace(pixels, centre=pixels.centre.new_tensor([hints.centre]))
    found = Surroundings.of(pixels, hints.einstein_radius and hints.einstein_radius / float(pixels.pixel_scale))
    return found if hints.satellite is None else found.with_neighbour(pixels, hints.satellite)

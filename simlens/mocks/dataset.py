"""Mocks as a torch `Dataset`, for training a network of any kind."""

import operator
from collections.abc import Iterable
from functools import partial
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.data import Dataset, get_worker_info

from simlens.mocks.generator import MockGenerator
from simlens.mocks.result import Mocks
from simlens.mocks.settings import MockSettings
from simlens.runtime.devices import choose_device
from simlens.runtime.errors import InputError


class MockExample(NamedTuple):
    """One mock and its truth as plain tensors, read as `example.image` or `example["image"]`.

    Fields are scalars unless a shape is stated, and a `DataLoader` adds a leading batch axis to each. Lengths are in
    arcsec, with positions measured from the middle of the image, and angles are in radians from +x.
    """

    image: Tensor
    """[H, W] in e⁻/s."""
    noise: Tensor
    """[H, W] standard deviation of each pixel, in e⁻/s."""
    psf: Tensor
    """[k, k], summing to 1."""
    pixel_scale: Tensor
    signal_to_noise: Tensor
    z_lens: Tensor
    z_source: Tensor
    einstein_radius: Tensor
    slope: Tensor
    axis_ratio: Tensor
    position_angle: Tensor
    lens_x: Tensor
    lens_y: Tensor
    shear_1: Tensor
    shear_2: Tensor
    multipole_amplitude: Tensor
    """[3] for orders 1, 3 and 4."""
    multipole_angle: Tensor
    """[3] from the lens's major axis."""
    source_x: Tensor
    source_y: Tensor
    source_radius: Tensor
    """The half-light radius."""
    source_flux: Tensor
    """Unlensed, in e⁻/s."""
    source_galaxy: Tensor
    """Which galaxy of the source library."""
    has_subhalo: Tensor
    n_subhaloes: Tensor
    subhalo_mass: Tensor
    """Of the heaviest subhalo, in M☉. It and its position are 0 where there is none."""
    subhalo_x: Tensor
    subhalo_y: Tensor

    def __getitem__(self, key: Any) -> Any:
        return self._asdict()[key] if isinstance(key, str) else tuple.__getitem__(self, key)

    @classmethod
    def of(cls, mocks: Mocks) -> Self:
        """All of `mocks`, with a leading batch axis. The truth takes the images' device and precision."""
        observation = mocks.observation
        image = observation.image
        scene = mocks.scene.to(image.device, image.dtype)
        lens, source, haloes = scene.lens, scene.source, scene.subhaloes
        # [B, 3, 1 + N]. The column of zeros comes first, so it is the heaviest where all the rest are padding.
        table = (
            image.new_zeros(len(image), 3, 0) if haloes is None else torch.stack([haloes.mass, haloes.x, haloes.y], 1)
        )
        table = functional.pad(table, [1, 0])
        heaviest = table.take_along_dim(table[:, :1].argmax(2, keepdim=True), 2)[..., 0]
        count = (table[:, 0] > 0).sum(1)
        return cls(
            image,
            observation.noise,
            observation.psf,
            observation.pixel_scale,
            mocks.signal_to_noise.to(image),
            observation.z_lens,
            observation.z_source,
            *(lens.einstein_radius, lens.slope, lens.axis_ratio, lens.position_angle, lens.x, lens.y),
            *(lens.shear_1, lens.shear_2, lens.multipole_amplitude, lens.multipole_angle),
            *(source.x, source.y, source.half_light_radius, source.flux, source.galaxy),
            count > 0,
            count,
            *heaviest.unbind(1),
        )


class MockDataset(Dataset[MockExample]):
    """The first `n` mocks of a `MockGenerator` with the same keywords, rendered when they are asked for.

    Two defaults differ from the generator's. `split` is "train", so that test galaxies never enter training unasked,
    and `device` is the CPU. A `DataLoader`'s workers always render on the CPU, as a forked process cannot use CUDA.
    """

    def __init__(
        self, n: int, config: MockSettings | None = None, *, device: str | torch.device | None = "cpu", **keys: Any
    ) -> None:
        if not hasattr(n, "__index__") or n < 0:
            raise InputError(f"n must be a whole number of mocks, not {n!r}.")
        self._length, self.device = int(n), choose_device(device)
        keys = keys if config is not None else {"split": "train"} | keys
        generator = MockGenerator(config, device=self.device, **keys)
        keys["library"] = generator.library
        self._new_generator = partial(MockGenerator, config, **keys)
        self._generators = {self.device: generator}

    def __init_subclass__(cls) -> None:
        """A `DataLoader` prefers `__getitems__`, and so would silently skip a subclass's own `__getitem__`."""
        super().__init_subclass__()
        if "__getitem__" in vars(cls) and "__getitems__" not in vars(cls):
            cls.__getitems__ = None  # type: ignore[assignment, method-assign]

    @property
    def generator(self) -> MockGenerator:
        """The one that renders in this process."""
        device = self.device if get_worker_info() is None else torch.device("cpu")
        if device not in self._generators:
            self._generators[device] = self._new_generator(device=device)
        return self._generators[device]

    def mocks(self, indices: Iterable[int]) -> Mocks:
        """These items as one batch with the whole truth, including every subhalo."""
        rows = [operator.index(index) for index in indices]
        if outside := [row for row in rows if not -self._length <= row < self._length]:
            raise IndexError(f"There is no mock {outside[0]} in a dataset of {self._length}.")
        return self.generator([row % self._length for row in rows])

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> MockExample:
        return MockExample(*(column[0] for column in MockExample.of(self.mocks([index]))))

    def __getitems__(self, indices: Iterable[int]) -> list[MockExample]:
        """What a `DataLoader` calls: a whole batch is rendered at once."""
        return [MockExample(*row) for row in zip(*MockExample.of(self.mocks(indices)), strict=True)]

    def __getstate__(self) -> dict[str, Any]:
        """Generators may hold GPU memory, so each process builds its own."""
        return vars(self) | {"_generators": {}}

    def __repr__(self) -> str:
        config = self.generator.config
        return (
            f"MockDataset({self._length}, split={config.split!r}, seed={config.seed}, subhaloes={config.subhaloes!r})"
        )

"""The lists of a catalogue: each mock's subhaloes, field haloes and haloes' galaxies, laid end to end."""

from collections.abc import Callable
from dataclasses import fields, replace

import numpy as np
import torch
from torch import Tensor

from simlens.dark_matter.halo_list import field_profile
from simlens.dark_matter.model import DarkMatter
from simlens.lensing.field_haloes import FieldHaloes, HaloLight, Planes
from simlens.lensing.scene import Scene, Subhaloes
from simlens.runtime.batch import Padded

LISTS = {"subhaloes": "first_subhalo", "field_haloes": "first_field_halo", "halo_light": "first_halo_light"}
"""Each group, and the dataset of each mock's first row in it. `n_GROUP` counts its rows."""

ReadList = Callable[[str], tuple[np.ndarray, dict[str, np.ndarray]]]
"""From a group's name to the mock that each of its rows belongs to, and its columns."""


def halo_columns(scene: Scene) -> dict[str, Tensor]:
    """Datasets by their path in the file."""
    count = len(scene)
    subhaloes = scene.subhaloes or Subhaloes.padded([np.empty((4, 0))] * count)
    columns = _listed("subhaloes", subhaloes) | {"sheet": subhaloes.sheet}
    if (haloes := scene.field_haloes) is None:
        names = "mass", "concentration", "redshift", "x", "y"
        columns |= {f"field_haloes/{name}": torch.zeros(0, dtype=torch.float64) for name in names}
        return columns | {"n_field_haloes": torch.zeros(count, dtype=torch.long)}
    image, plane, _ = (haloes.mass > 0).nonzero().unbind(1)
    columns |= _listed("field_haloes", haloes) | {"field_haloes/redshift": haloes.planes.redshift[image, plane]}
    columns |= {f"planes/{name}": values for name, values in (vars(haloes.planes) | {"sheet": haloes.sheet}).items()}
    return columns | ({} if scene.halo_light is None else _listed("halo_light", scene.halo_light))


def _listed(group: str, items: Padded) -> dict[str, Tensor]:
    columns = {name: values for name, _ in items.PADDING if (values := getattr(items, name)) is not None}
    real = next(iter(columns.values())) > 0
    return {f"n_{group}": real.flatten(1).sum(1)} | {
        f"{group}/{name}": values[real] for name, values in columns.items()
    }


def read_subhaloes(read: ReadList, sheet: Tensor, model: DarkMatter) -> Subhaloes:
    image, columns = read("subhaloes")
    mass, radius, x, y, *more = Subhaloes.packed(image, (len(sheet),), _in_order(Subhaloes, columns))
    return Subhaloes(mass, radius, x, y, sheet, model.haloes.shape, *more)


def with_field_haloes(scene: Scene, read: ReadList, planes: dict[str, Tensor], model: DarkMatter) -> Scene:
    """`planes` holds the datasets of that group."""
    (image, columns), redshift = read("field_haloes"), planes["redshift"].numpy()
    place = image * redshift.shape[1] + (redshift[image] < columns["redshift"][:, None]).sum(1)
    mass, concentration, x, y, *collapsed = FieldHaloes.packed(place, redshift.shape, _in_order(FieldHaloes, columns))
    geometry = Planes(*(planes[column.name] for column in fields(Planes)))
    shapes = model.haloes.planes[0], field_profile(model), *collapsed
    scene = replace(scene, field_haloes=FieldHaloes(mass, concentration, x, y, planes["sheet"], geometry, *shapes))  # type: ignore[arg-type]
    if not model.haloes.light:
        return scene
    image, columns = read("halo_light")
    return replace(scene, halo_light=HaloLight(*HaloLight.packed(image, (len(scene),), _in_order(HaloLight, columns))))


def _in_order(kind: type[Padded], columns: dict[str, np.ndarray]) -> list[np.ndarray]:
    return [columns[name] for name, _ in kind.PADDING if name in columns]

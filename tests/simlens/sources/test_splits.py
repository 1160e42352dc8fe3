"""No galaxy may be in two splits, whichever picture it comes from."""

import csv
from collections import defaultdict
from dataclasses import replace

import numpy as np
import pytest
from astropy.io import fits
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage
from skimage.data import hubble_deep_field

from simlens.sources.alignment import Alignment, find_alignment
from simlens.sources.build import build_library, builtin_library
from simlens.sources.deep_field import deep_field_cutouts
from simlens.sources.fits_input import read_cutouts
from simlens.sources.library import SPLITS
from simlens.sources.splits import SPLIT_LIST, listed_split, write_split_list
from simlens.sources.stamp import make_galaxy


def read_list(path):
    with path.open() as file:
        return {row["name"]: row for row in csv.DictReader(file)}


@pytest.fixture(scope="module")
def largest_builtin():
    cutouts = sorted(deep_field_cutouts(), key=lambda cutout: -cutout.footprint.sum())[:60]
    return list(filter(None, map(make_galaxy, cutouts)))


def test_packaged_list_gives_each_group_one_split():
    rows = read_list(SPLIT_LIST)
    groups = defaultdict(list)
    for row in rows.values():
        groups[row["group"]].append(row["split"])
    assert all(len(set(splits)) == 1 and len(splits) < 30 for splits in groups.values())
    shares = [np.mean([row["split"] == split for row in rows.values()]) for split in SPLITS]
    assert shares == pytest.approx([0.65, 0.15, 0.2], abs=0.02)
    # Repeats with recognisable arms and clumps, model-labelled from pictures of the pairs.
    for first, second in [
        ("hudf/HUDF_007", "xdf/0402-0123"),
        ("hudf/HUDF_019", "xdf/0076-0406"),
        ("hudf/HUDF_048", "xdf/0562-0215"),
        ("hudf/HUDF_061", "candels/CANDELS_028"),
        ("hudf/HUDF_071", "candels/CANDELS_004"),
    ]:
        assert rows[first]["group"] == rows[second]["group"]


def test_a_new_list_keeps_copies_together(largest_builtin, tmp_path):
    known = largest_builtin[0]
    new = [replace(g, name=f"new/{i}-{i}", stamp=np.rot90(g.stamp)) for i, g in enumerate(largest_builtin)]
    write_split_list([known, *new], tmp_path / "splits.csv")
    rows = read_list(tmp_path / "splits.csv")
    assert rows["new/0-0"]["split"] == rows[known.name]["split"] == listed_split(known)
    assert np.mean([row["split"] == "train" for row in rows.values()]) == pytest.approx(0.65, abs=0.04)


def test_turned_copies_of_test_galaxies_stay_in_test(tmp_path):
    builtin = builtin_library()
    for row in builtin.indices("test")[:6]:
        copy = ndimage.zoom(ndimage.rotate(builtin.stamps[row].numpy()[::-1], 37.0 + row), 0.7)
        fits.writeto(tmp_path / f"{row}.fits", copy * (copy > 1e-3 * copy.max()))
    assert build_library([tmp_path], include_builtin=False).splits == ("test",) * 6


def test_a_mosaic_of_the_same_sky_inherits_the_builtin_splits(tmp_path):
    """The green channel alone, on another stretch, flipped, turned, enlarged and noisier."""
    green = hubble_deep_field()[..., 1] / 255
    turn = np.radians(25)
    matrix = np.array([[np.cos(turn), np.sin(turn)], [np.sin(turn), -np.cos(turn)]]) / 2
    offset = np.array([260, 400]) - matrix @ [400, 400]
    mosaic = ndimage.affine_transform(np.sinh(3 * green), matrix, offset, (800, 800), cval=np.nan)
    fits.writeto(tmp_path / "field.fits", mosaic + np.random.default_rng(0).normal(0, 0.1, mosaic.shape))
    library, builtin = build_library([tmp_path / "field.fits"], include_builtin=False), builtin_library()

    places = np.array([name[4:].split("-") for name in builtin.names], dtype=float)
    repeats = 0
    for name, split in zip(library.names, library.splits, strict=True):
        distance = np.linalg.norm(places - (matrix @ np.array(name.split("-")[1:], float) + offset), axis=1)
        if distance.min() < 3:
            repeats += 1
            assert split == builtin.splits[distance.argmin()]
    assert repeats >= 25


@given(*[st.builds(Alignment, st.booleans(), st.integers(0, 71), st.just(2.0), st.just(4.0))] * 2)
def test_alignments_compose_and_invert(first, second):
    def direction(alignment, angle):
        return (alignment.angle - angle if alignment.flipped else angle - alignment.angle) % 72

    assert direction(first.then(second), 5) == direction(second, direction(first, 5))
    assert first.then(first.inverse()) == Alignment(False, 0, 1.0, 1.0)


def test_real_stamps_align_with_the_deep_field_and_are_known_when_renamed(real_data, largest_builtin, tmp_path):
    (tmp_path / "renamed.fits").symlink_to(real_data / "sources" / "hudf.fits")
    galaxies = list(filter(None, map(make_galaxy, read_cutouts(tmp_path / "renamed.fits"))))
    rows = read_list(SPLIT_LIST)
    assert all(listed_split(g) == rows[g.name.replace("renamed", "hudf")]["split"] for g in galaxies)
    alignment = find_alignment(largest_builtin, galaxies)
    assert (alignment.flipped, alignment.angle) == (True, 62)
    assert alignment.scale == pytest.approx(0.14 / 0.03, rel=0.05)

import errno
import json
import multiprocessing
import signal
import subprocess
import sys
from dataclasses import replace

import h5py
import numpy as np
import pytest
import torch
from astropy import units

from simlens import Catalogue, InputError, MockGenerator, Renderer, Subhaloes, commands, gallery
from simlens.commands import CatalogueSettings, mock
from simlens.lens_table import read_lens_table, write_lens_table
from simlens.mocks.catalogue import catalogue_arrays
from simlens.runtime.runs import open_run

SMALL = {"size": 16, "subhaloes": "training", "device": "cpu"}


def contents(path):
    found = {}
    with h5py.File(path) as file:
        file.visititems(lambda name, item: found.update({name: item[()]}) if isinstance(item, h5py.Dataset) else None)
    return found


@pytest.mark.parametrize("subhaloes", ["none", "training", "population"])
def test_a_catalogue_holds_the_whole_truth(device, tmp_path, subhaloes):
    keys = {
        "subhaloes": subhaloes,
        "size": (40, 61),
        "multipoles": 0.01,
        "haloes": {"compensate": True, "profile": "truncated_nfw"},
    }
    path = mock(n=6, out=tmp_path, device=str(device), **keys)
    generator, catalogue = MockGenerator(device=device, **keys), Catalogue(path)
    mocks = generator(6)
    rounding = 0 if device.type == "cpu" else 1e-5  # A GPU adds haloes to its mesh in no fixed order.
    stored = catalogue.observation(range(2, 5)).image
    torch.testing.assert_close(stored, mocks.observation.image[2:5].cpu(), atol=rounding, rtol=0)
    again = Renderer(catalogue.instrument, device).image(catalogue.scene(range(2, 5)))
    torch.testing.assert_close(again, generator.renderer.image(mocks.scene[2:5]), atol=1e-4, rtol=0)
    with h5py.File(path) as file:
        assert file["images"].shape == file["noise"].shape == (6, 40, 61)
        assert file["n_subhaloes"][:].sum() == len(file["subhaloes/mass"]) == catalogue.subhalo_count
        assert (file["n_subhaloes"][:].min() > 20) == (subhaloes == "population")
        assert units.Unit(file["subhaloes/mass"].attrs["unit"]) == units.solMass
        assert json.loads(file.attrs["config"])["subhaloes"] == subhaloes
    assert {file.name for file in tmp_path.glob("[!.]*")} == {
        "catalogue.h5",
        "checksums.sha256",
        "config.yaml",
        "summary.json",
        "mocks.png",
    }


def test_a_subhalo_is_at_one_pixel_in_mock_label_figure_and_fits(device, scene, tmp_path):
    """A tiny halo in front of an even glow, with no PSF: the image changes most right beside it."""
    generator = MockGenerator(device=device, size=(40, 61))
    renderer = Renderer(replace(generator.instrument, psf=[[1.0]]), device)
    ramp = torch.linspace(1, 2, 96).expand(1, 96, 96)
    smooth = replace(scene, source=replace(scene.source, stamp=ramp, stamp_scale=torch.tensor([0.2])))
    clumpy = smooth.with_subhaloes(Subhaloes.of(1e8, 0.7, -0.3, 0.01))
    observation = renderer.observe(clumpy, None)
    change = (observation.image - renderer.image(smooth)).square()
    rows, columns = np.indices((40, 61))
    place = [np.average(axis, weights=change[0].cpu() ** 2) for axis in (columns, rows)]
    np.testing.assert_allclose(place, [44, 13.5], atol=0.25)

    replace(generator(1), observation=observation, scene=clumpy).save(tmp_path / "one.h5")
    stored = contents(tmp_path / "one.h5")
    np.testing.assert_allclose([stored["subhaloes/x_pixel"][0], stored["subhaloes/y_pixel"][0]], [44, 13.5], atol=1e-5)
    (row,) = read_lens_table(write_lens_table(tmp_path / "fits", observation, ["a"]))
    torch.testing.assert_close(row.load().image, observation.image.cpu())
    (drawn,) = gallery(observation).axes[0].images
    left, right, bottom, top = drawn.get_extent()
    assert drawn.origin == "lower"
    np.testing.assert_allclose(
        [left + 44.5 / 61 * (right - left), bottom + 14 / 40 * (top - bottom)], [0.7, -0.3], atol=1e-6
    )


KILLED_IN_SHARD_2 = """
import os, signal, sys, numpy
from simlens.commands import mock
save = numpy.savez
def die_while_writing(path, **arrays):
    save(path, **arrays)
    if "-256-" in path.name:
        os.truncate(path, 1000)
        os.kill(os.getpid(), signal.SIGKILL)
numpy.savez = die_while_writing
mock(n=600, size=16, subhaloes="training", device="cpu", out=sys.argv[1])
"""


def test_a_killed_run_resumes_to_the_unbroken_result(tmp_path, monkeypatch):
    unbroken = contents(mock(n=600, out=tmp_path / "whole", **SMALL))
    out = tmp_path / "killed"
    assert (
        subprocess.run([sys.executable, "-c", KILLED_IN_SHARD_2, out], capture_output=True).returncode
        == -signal.SIGKILL
    )
    assert not (out / "catalogue.h5").exists()
    assert [file.name for file in out.glob("shards/[!.]*")] == ["mocks-0-256.npz"]

    drawn = []
    monkeypatch.setattr(
        commands,
        "catalogue_arrays",
        lambda mocks: drawn.append(int(mocks.index[0])) or catalogue_arrays(mocks),
    )
    np.testing.assert_equal(contents(mock(n=600, out=out, **SMALL)), unbroken)
    assert drawn == [256, 512]
    assert not list(out.rglob(".partial*"))
    mock(n=600, out=out, **SMALL)
    assert drawn == [256, 512]


def test_a_full_disk_leaves_no_half_written_file(tmp_path, monkeypatch):
    def full(path, **arrays):
        path.write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(np, "savez", full)
        with pytest.raises(OSError, match="No space"):
            mock(n=4, out=tmp_path, **SMALL)
    assert {file.name for file in tmp_path.rglob("*") if file.is_file()} <= {"config.yaml", ".lock"}
    assert len(Catalogue(mock(n=4, out=tmp_path, **SMALL))) == 4


def test_an_out_that_is_busy_different_or_foreign_is_refused(tmp_path):
    keys = {"n": 2, "out": tmp_path / "run", **SMALL}
    with (
        open_run("mock", CatalogueSettings(**keys)),
        pytest.raises(InputError, match="Another simlens process"),
    ):
        mock(**keys)
    before = mock(**keys).read_bytes()
    with pytest.raises(InputError, match=r"haloes.scatter was None, and is now 0.1"):
        mock(**keys, haloes={"scatter": 0.1})
    assert (tmp_path / "run" / "catalogue.h5").read_bytes() == before
    with pytest.raises(InputError, match="not a simlens run"):
        mock(**keys | {"out": tmp_path})
    (tmp_path / "config.yaml").write_text("a: [")
    with pytest.raises(InputError, match="not a simlens run"):
        mock(**keys | {"out": tmp_path})


def test_the_default_out_follows_the_config_and_the_contents_of_inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    camera = "pixel_scale: 0.1\nsize: 16\nexposure: 100\nzero_point: 26\nsky: 22\nread_noise: 4\npsf: [[1]]\n"
    (tmp_path / "camera.yaml").write_text(camera)
    first = mock(n=1, instrument="camera.yaml")
    assert mock(n=1, instrument="camera.yaml", device="cpu") == first
    assert mock(n=1, instrument="camera.yaml", seed=1) != first
    (tmp_path / "camera.yaml").write_text(camera.replace("100", "200"))
    assert mock(n=1, instrument="camera.yaml") != first


def first_pixel(catalogue, row):
    return float(catalogue.observation(range(row, row + 1)).image[0, 0, 0])


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_workers_can_share_a_catalogue(tmp_path, method):
    catalogue = Catalogue(mock(n=4, out=tmp_path, **SMALL))
    expected = catalogue.observation(range(4)).image[:, 0, 0].tolist()
    with multiprocessing.get_context(method).Pool(2) as pool:
        assert pool.starmap(first_pixel, [(catalogue, row) for row in range(4)]) == expected


def test_other_files_and_later_formats_are_refused(tmp_path, library):
    path = mock(n=1, out=tmp_path / "run", **SMALL)
    library.save(tmp_path / "sources.h5")
    (tmp_path / "cut.h5").write_bytes(path.read_bytes()[:3000])
    with h5py.File(path, "r+") as file:
        file.attrs["format_version"] = 99
    for file, cause in (
        (path, "format 99"),
        (tmp_path / "sources.h5", "not a simlens catalogue"),
        (tmp_path / "cut.h5", "whole"),
    ):
        with pytest.raises(InputError, match=cause):
            Catalogue(file)

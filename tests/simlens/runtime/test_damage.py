"""A run's folder when its files are damaged, or its file system is full, read-only or without locks."""

import errno
import fcntl
import hashlib
import os
import resource
import signal
from contextlib import contextmanager

import h5py
import numpy as np
import pytest
import torch
from astropy.io import fits
from hypothesis import given
from hypothesis import strategies as st

from simlens.runtime.errors import InputError, StorageError
from simlens.runtime.runs import SharedRunSettings, open_run
from simlens.runtime.settings import settings
from simlens.runtime.shards import Shards
from simlens.runtime.storage import atomic


@settings
class Keys(SharedRunSettings):
    n: int = 20


def squares(out, computed=None, **keys):
    """The smallest command. It adds the items that it computes to `computed`."""

    def compute(items):
        (computed if computed is not None else []).extend(items)
        return {"square": np.square(items)}

    config = Keys(out=out, **keys)
    with open_run("squares", config) as run:
        if not run.finished("squares.csv"):
            values = run.shards.gather("squares", config.n, 10, compute)["square"]
            for name in ("squares.csv", "copy.csv"):
                with atomic(run.path / name) as scratch:
                    np.savetxt(scratch, values, "%d")
            run.save_summary({"message": f"The sum is {values.sum()}."})
    return np.loadtxt(run.path / "squares.csv").tolist()


SQUARES = [i * i for i in range(20)]


@given(place=st.floats(0, 1, exclude_max=True), cut=st.booleans())
def test_a_shard_that_is_cut_or_changed_anywhere_gives_the_right_values(tmp_path, place, cut):
    shards, values = Shards(tmp_path), {"square": np.square(range(500))}
    shards.cached("one", lambda: values)
    stored = bytearray((path := tmp_path / "shards" / "one.npz").read_bytes())
    stored[at := int(place * len(stored))] ^= 0xFF
    path.write_bytes(stored[:at] if cut else stored)
    np.testing.assert_equal(shards.cached("one", lambda: values), values)
    path.unlink()


@pytest.mark.parametrize("worker", [None, 0])
def test_only_the_damaged_shard_is_redone(tmp_path, worker):
    squares(tmp_path)
    (tmp_path / "summary.json").unlink()
    os.truncate(tmp_path / "shards" / "squares-10-20.npz", 100)
    assert squares(tmp_path, computed := [], worker=worker) == SQUARES
    assert computed == list(range(10, 20))


@pytest.mark.parametrize("name", ["squares.csv", "copy.csv", "summary.json"])
@pytest.mark.parametrize("damage", [lambda text: text[:-9], lambda text: bytes(len(text))], ids=["cut", "zeroed"])
def test_a_changed_result_is_refused_by_name_and_made_again_once_it_is_gone(tmp_path, name, damage):
    squares(tmp_path)
    whole = (path := tmp_path / name).read_bytes()
    path.write_bytes(damage(whole))
    with pytest.raises(InputError, match=f"{name} is damaged"):
        squares(tmp_path)
    assert path.read_bytes() == damage(whole)
    path.unlink()
    assert squares(tmp_path) == SQUARES and path.read_bytes() == whole


def test_checksums_are_those_of_sha256sum_and_cut_ones_vouch_for_nothing(tmp_path):
    squares(tmp_path)
    lines = (tmp_path / "checksums.sha256").read_text().splitlines(keepends=True)
    names = "copy.csv", "squares.csv", "summary.json"
    assert lines == [f"{hashlib.sha256((tmp_path / name).read_bytes()).hexdigest()}  {name}\n" for name in names]
    (tmp_path / "checksums.sha256").write_text(lines[0])
    os.truncate(tmp_path / "squares.csv", 5)
    assert squares(tmp_path) == SQUARES


def test_a_log_in_the_folder_may_go_on_growing(tmp_path):
    squares(tmp_path)
    (tmp_path / "summary.json").unlink()
    for text in ("started", "started, and ended"):
        (tmp_path / "job.log").write_text(text)
        assert squares(tmp_path) == SQUARES


def test_a_config_cut_anywhere_is_refused_by_name(tmp_path):
    squares(tmp_path)
    whole = (path := tmp_path / "config.yaml").read_bytes()
    for length in range(len(whole)):
        path.write_bytes(whole[:length])
        with pytest.raises(InputError, match=r"config\.yaml is damaged"):
            squares(tmp_path)
    path.write_bytes(whole.replace(b"n: 20", b"n: 2") + b"# a note\n")
    with pytest.raises(InputError, match="n was 2, and is now 20"):
        squares(tmp_path)


def test_a_repeated_command_says_its_message_again(tmp_path, caplog):
    squares(tmp_path)
    squares(tmp_path)
    assert caplog.messages == ["The sum is 2470."] * 2


def failing(number):
    def fail(*arguments, **keys):
        raise OSError(number, os.strerror(number))

    return fail


@pytest.mark.parametrize("worker", [None, 0])
@pytest.mark.parametrize(
    ("module", "call", "number", "cause"),
    [
        (fcntl, "flock", errno.ENOSYS, "has no file locks"),
        (fcntl, "flock", errno.ENOLCK, "has no file locks"),
        (fcntl, "flock", errno.ENOTSUP, "has no file locks"),
        (os, "open", errno.EROFS, r"cannot be written \(Read-only file system\)"),
    ],
)
def test_a_folder_that_cannot_be_locked_is_refused_unless_its_run_is_finished(
    tmp_path, monkeypatch, worker, module, call, number, cause
):
    squares(tmp_path / "finished")
    before = {file: file.stat().st_mtime_ns for file in (tmp_path / "finished").rglob("*.*")}
    with monkeypatch.context() as patch:
        patch.setattr(module, call, failing(number))
        with pytest.raises(InputError, match=f"out=.*new {cause}"):
            squares(tmp_path / "new", worker=worker)
        assert squares(tmp_path / "finished", worker=worker) == SQUARES
    assert {file: file.stat().st_mtime_ns for file in (tmp_path / "finished").rglob("*.*")} == before


@contextmanager
def files_limited_to(size):
    """The system then refuses writes as a full disk does, though with another errno."""
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


def write_hdf5(path, values):
    with h5py.File(path, "w") as file:
        file["values"] = values


@pytest.mark.parametrize(
    "write",
    [write_hdf5, fits.writeto, np.savez, lambda path, values: torch.save(torch.from_numpy(values), path)],
    ids=["h5py", "astropy", "numpy", "torch"],
)
def test_every_library_gives_the_same_sentence_when_the_disk_refuses(tmp_path, write):
    path = tmp_path / "result.npz"
    path.write_text("earlier")
    with files_limited_to(50_000), pytest.raises(StorageError) as caught, atomic(path) as scratch:
        write(scratch, np.ones(100_000))
    assert str(caught.value) == f"{path} could not be written: File too large."
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "earlier"


def test_an_array_too_large_for_the_room_that_is_left_gets_the_same_sentence(tmp_path):
    with pytest.raises(StorageError, match="No space left on device"), atomic(tmp_path / "maps.fits"):
        raise OSError("Not enough free space to write 80000000 bytes after offset 2880")  # NumPy's, through astropy.


@pytest.mark.parametrize("error", [RuntimeError("CUDA out of memory"), FileNotFoundError(errno.ENOENT, "no input")])
def test_other_errors_are_not_blamed_on_the_disk(tmp_path, error):
    with pytest.raises(type(error)) as caught, atomic(tmp_path / "result"):
        raise error
    assert caught.value is error and not list(tmp_path.iterdir())


def test_torch_can_save_under_a_name_without_a_suffix(tmp_path):
    with atomic(tmp_path / "model") as scratch:
        torch.save(torch.ones(3), scratch)
    assert torch.load(tmp_path / "model").tolist() == [1, 1, 1]

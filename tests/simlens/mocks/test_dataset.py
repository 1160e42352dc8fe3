import pickle

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, default_collate

from simlens import InputError, MockGenerator
from simlens.mocks import dataset as module
from simlens.mocks.dataset import MockDataset, MockExample

KEYS = {"instrument": "euclid_vis", "subhaloes": "training", "multipoles": 0.02, "seed": 5}


@pytest.fixture(scope="module")
def dataset():
    return MockDataset(12, **KEYS)


@pytest.fixture(scope="module")
def batch(dataset):
    return next(iter(DataLoader(dataset, batch_size=12)))


def assert_same(one, other):
    """To rounding, which depends on the other mocks of a batch and on the device."""
    assert type(one) is type(other) is MockExample
    torch.testing.assert_close(one._asdict(), other._asdict(), rtol=1e-3, atol=1e-5, check_device=False)


def test_items_are_the_generators_training_mocks(batch):
    mocks = MockGenerator(split="train", device="cpu", **KEYS)(12)
    lens, source = mocks.scene.lens, mocks.scene.source
    expected = vars(mocks.observation) | vars(lens) | {"signal_to_noise": mocks.signal_to_noise}
    expected |= {"lens_x": lens.x, "lens_y": lens.y, "source_radius": source.half_light_radius}
    expected |= {f"source_{name}": values for name, values in vars(source).items()}
    for name in MockExample._fields:
        if "subhalo" not in name:
            torch.testing.assert_close(batch[name], expected[name], check_dtype=False, rtol=1e-6, atol=1e-7, msg=name)
    assert {column.dtype for column in batch} == {torch.float32, torch.int64, torch.bool}
    assert batch["image"] is batch.image is batch[0]


def test_the_truth_names_the_heaviest_subhalo_or_none(dataset, batch):
    haloes = dataset.mocks(range(12)).scene.subhaloes
    assert 0 in haloes.count
    assert haloes.mass.argmax(1).any(), "the heaviest is not always the first"
    for i in range(12):
        present = [row for row in zip(haloes.mass[i], haloes.x[i], haloes.y[i], strict=True) if row[0] > 0]
        found = batch.subhalo_mass[i], batch.subhalo_x[i], batch.subhalo_y[i]
        np.testing.assert_allclose(found, max(present, default=(0, 0, 0)), rtol=1e-6)
        assert (batch.n_subhaloes[i], batch.has_subhalo[i]) == (len(present), bool(present))
    smooth = MockDataset(1, **KEYS | {"subhaloes": "none"})[0]
    assert (smooth.has_subhalo, smooth.n_subhaloes, smooth.subhalo_mass) == (False, 0, 0)


def test_test_galaxies_enter_only_when_asked_for(batch, library):
    assert {library.splits[i] for i in batch.source_galaxy} == {"train"}
    assert library.splits[MockDataset(1, split="test", **KEYS)[0].source_galaxy] == "test"


def test_it_is_indexed_like_a_list(dataset, batch):
    assert_same(default_collate(list(dataset)), batch)
    assert_same(dataset[-12], dataset[np.int64(0)])
    assert_same(dataset[-1], dataset[torch.tensor(11)])
    for index in (12, -13):
        with pytest.raises(IndexError, match=f"no mock {index} "):
            dataset[index]


@pytest.mark.parametrize(("n", "keys", "cause"), [(-1, {}, "n must"), (2.5, {}, "n must"), (1, {"sede": 1}, "sede")])
def test_bad_input_is_refused_at_once(n, keys, cause):
    with pytest.raises(InputError, match=cause):
        MockDataset(n, **keys)


def test_a_loader_renders_each_batch_in_one_call(dataset, monkeypatch):
    calls, call = [], MockGenerator.__call__
    monkeypatch.setattr(MockGenerator, "__call__", lambda self, rows: calls.append(rows) or call(self, rows))
    list(DataLoader(dataset, batch_size=3, sampler=[7, 1, 4, 0]))
    assert calls == [[7, 1, 4], [0]]


def test_a_loader_uses_a_subclasss_own_items(batch):
    class Images(MockDataset):
        def __getitem__(self, index):
            return super().__getitem__(index).image[None]

    assert next(iter(DataLoader(Images(2, **KEYS), batch_size=2))).shape == (2, 1, *batch.image.shape[1:])


@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
@pytest.mark.parametrize("start_method", ["fork", "spawn", "forkserver"])
def test_workers_give_the_same_mocks(start_method, device, batch):
    dataset = MockDataset(12, device=device, **KEYS)
    assert dataset[0].image.device.type == device.type
    (found,) = DataLoader(dataset, batch_size=12, num_workers=1, multiprocessing_context=start_method, timeout=300)
    assert_same(found, batch)


def test_neither_a_pickle_nor_a_worker_touches_the_gpu(dataset, monkeypatch):
    """The meta device stands in for one."""
    monkeypatch.setattr(module, "choose_device", torch.device)
    elsewhere = MockDataset(12, device="meta", **KEYS)
    assert b"Renderer" not in pickle.dumps(elsewhere)
    monkeypatch.setattr(module, "get_worker_info", object)
    assert_same(elsewhere[3], dataset[3])

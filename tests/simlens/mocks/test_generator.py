import json
import multiprocessing
from pathlib import Path

import numpy as np
import pytest
import torch

from simlens import InputError, MockGenerator
from simlens.runtime.seeds import Stream
from simlens.runtime.tables import read_table
from simlens.sources.library import SPLITS


def test_the_benchmark_sample_is_frozen(device):
    rows = read_table(Path(__file__).parents[3] / "benchmarks" / "results" / "benchmark_sample.csv", ["galaxy"])
    generator = MockGenerator(device=device, subhaloes="none")
    mocks = generator(100)
    assert [generator.library.names[i] for i in mocks.scene.source.galaxy] == [row.text("galaxy") for row in rows]
    scene = mocks.scene
    for name, values in (
        ("z_lens", scene.geometry.z_lens),
        ("z_source", scene.geometry.z_source),
        ("einstein_radius", scene.lens.einstein_radius),
        ("axis_ratio", scene.lens.axis_ratio),
        ("source_radius", scene.source.half_light_radius),
        ("source_flux", scene.source.flux),
        ("signal_to_noise", mocks.signal_to_noise),
    ):
        np.testing.assert_allclose(values, [row.number(name) for row in rows], rtol=2e-3, err_msg=name)


RELEASED = json.loads(Path(__file__).with_name("released_mocks.json").read_text())


@pytest.mark.parametrize("case", RELEASED)
def test_a_seed_gives_the_mocks_of_version_0_2_0(device, case):
    """The file holds four noisy pixels of each mock, and the count and sums of its haloes, from that version."""
    generator = MockGenerator(device=device, dark_matter="paper", **RELEASED[case]["keys"])
    mocks = generator([0, 4 * 10**9, 2**32 + 5]).to("cpu")
    height, width = mocks.observation.image.shape[1:]
    pixels = 0, [0, height // 2, height // 3, -1], [0, width // 3, width // 2, -1]
    for mock, expected in zip(mocks.split(1), RELEASED[case]["mocks"], strict=True):
        observation, haloes = mock.observation, mock.scene.subhaloes
        assert (
            (observation.image[pixels] - torch.tensor(expected["pixels"])) / observation.noise[pixels]
        ).abs().max() < 0.02
        assert float(mock.scene.source.flux) == pytest.approx(expected["flux"], rel=1e-3)
        assert float(observation.psf.max()) == pytest.approx(expected["psf_peak"], rel=1e-4)
        if "haloes" in expected:
            sums = [column[haloes.mass > 0].abs().sum() for column in (haloes.mass, haloes.radius, haloes.x, haloes.y)]
            np.testing.assert_allclose([int(haloes.count), *sums, float(haloes.sheet)], expected["haloes"], rtol=1e-6)


def test_cores_and_pieces_that_share_the_work_give_the_same_mocks(device, monkeypatch):
    generator = MockGenerator(
        device=device, instrument="euclid_vis", haloes={"scatter": 0.1, "compensate": True}, log_m_cutoff=7
    )
    alone, cores = generator(10), torch.get_num_threads()
    monkeypatch.setattr("simlens.lensing.scene._HALOES_PER_CORE", 100)
    monkeypatch.setattr("simlens.observing.render._NOISE_PER_CORE", 1)
    monkeypatch.setattr("simlens.mocks.generator.batch_size", lambda *_, **__: 4 * alone.observation.image[0].numel())
    torch.set_num_threads(3)
    try:
        shared = generator(10)
    finally:
        torch.set_num_threads(cores)
    torch.testing.assert_close(shared.scene.source.flux, alone.scene.source.flux, rtol=1e-3, atol=0)
    for name in ("mass", "radius", "x", "y", "sheet"):
        torch.testing.assert_close(getattr(shared.scene.subhaloes, name), getattr(alone.scene.subhaloes, name))
    assert ((shared.observation.image - alone.observation.image) / alone.observation.noise).abs().max() < 0.02


@pytest.mark.parametrize("subhaloes", ["training", "population"])
def test_a_mock_depends_only_on_its_seed_and_index(device, subhaloes):
    keys = {"subhaloes": subhaloes, "multipoles": 0.01, "systematics": {"psf_variation": 0.1}}
    batch = MockGenerator(device=device, **keys)(12).observation
    for i in (0, 7, 11):
        alone = MockGenerator(device="cpu", **keys)([i]).observation.to(device)
        assert ((alone.image - batch.image[i]) / alone.noise).abs().max() < 0.02
    assert not torch.allclose(
        MockGenerator(device=device, seed=1, **keys)([0]).observation.image, batch.image[0], atol=0.01
    )


def test_subhaloes_change_neither_lens_nor_source(device):
    smooth, clumpy = (MockGenerator(device=device, subhaloes=kind)(4).scene for kind in ("none", "population"))
    assert torch.equal(smooth.lens.einstein_radius, clumpy.lens.einstein_radius)
    torch.testing.assert_close(smooth.source.flux, clumpy.source.flux)


def test_a_small_image_crops_the_same_mock(device):
    small, usual = (MockGenerator(device=device, subhaloes="none", size=size)(8) for size in (16, 128))
    assert small.observation.image.isfinite().all()
    assert float((small.scene.source.flux / usual.scene.source.flux).median()) == pytest.approx(1, abs=0.02)


def image_sums(indices):
    torch.set_num_threads(1)
    return MockGenerator(device="cpu", size=48, subhaloes="training")(indices).observation.image.sum((1, 2)).tolist()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_workers_and_epochs_repeat_no_mock():
    with multiprocessing.get_context("spawn").Pool(2) as pool:
        sums = np.ravel(pool.map(image_sums, [range(start, start + 8) for start in range(0, 64, 8)]))
    assert len(set(sums)) == 64
    np.testing.assert_allclose(
        sums,
        MockGenerator(device="cpu", size=48, subhaloes="training")(64).observation.image.sum((1, 2)),
        rtol=1e-4,
    )


def test_splits_share_no_seed_and_no_galaxy(device):
    generators = [MockGenerator(device=device, size=16, subhaloes="none", split=split) for split in SPLITS]
    for split, generator in zip(SPLITS, generators, strict=True):
        assert {generator.library.splits[i] for i in generator(60).scene.source.galaxy} == {split}
    keys = [generator.key(stream, i) for generator in generators for stream in Stream for i in range(20)]
    assert len({np.random.default_rng(key).random() for key in keys}) == len(keys)


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"f_sub": -1}, "f_sub"),
        ({"log_m_hm": 1e8}, "log_m_hm"),
        ({"subhalos": "none"}, "subhalos: no such key"),
        ({"population": {"z_lens": (0.5, 0.2)}}, "lower limit"),
        (
            {"population": {"einstein_radius": (9, 10), "z_source": (0.2, 0.3), "z_lens": (0.15, 0.19)}},
            "No galaxy",
        ),
        ({"instrument": "jwst"}, "hst_acs"),
        ({"device": "cuda:99"}, "not present"),
        (
            {"f_sub": 1, "population": {"model": "wide", "einstein_radius": (10, 10), "z_lens": (1, 1)}},
            "1,000,000",
        ),
    ],
)
def test_bad_settings_name_their_cause(keys, cause):
    with pytest.raises(InputError, match=cause):
        MockGenerator(**keys)(1)

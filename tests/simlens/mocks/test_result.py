from dataclasses import replace

import h5py
import numpy as np
import pytest
import torch

from simlens import Catalogue, InputError, MockGenerator
from simlens.mocks.result import Mocks

SMALL = {"instrument": "euclid_vis", "size": 40}


@pytest.fixture(scope="module")
def mocks():
    return MockGenerator(device="cpu", seed=3, lens_light="present", **SMALL)(range(10, 16))


@pytest.fixture
def saved(mocks, tmp_path):
    mocks.save(tmp_path / "mocks.h5")
    return tmp_path / "mocks.h5"


def test_mocks_show_themselves(mocks):
    table = mocks.table()
    assert list(table["name"]) == [f"test-3-{i}" for i in range(10, 16)]
    assert table["n_subhaloes"].tolist() == mocks.scene.subhaloes.count.tolist()
    assert str(mocks).startswith(f"6 mock lenses of 40×40 pixels, with {table['n_subhaloes'].mean():,.0f} subhaloes")
    assert repr(mocks[0]).startswith("<Mocks: 1 mock lens of")
    assert [axes.get_title() for axes in mocks.plot(2).axes] == ["test-3-10", "test-3-11"]
    assert "test-3-15" in mocks._repr_html_()


def test_a_saved_selection_keeps_its_names_and_its_truth(mocks, tmp_path):
    some = mocks[[4, 1, 2]]
    some.save(tmp_path / "some.h5")
    loaded, catalogue = Mocks.load(tmp_path / "some.h5"), Catalogue(tmp_path / "some.h5")
    assert loaded.names == catalogue.names(range(3)) == ["test-3-14", "test-3-11", "test-3-12"]
    assert loaded.identities == catalogue.identities(range(3)) == some.identities
    assert loaded.origin == mocks.origin
    assert torch.equal(loaded.observation.image, some.observation.image)
    assert (loaded.table() == some.table()).all()
    assert (catalogue.mocks([2, 0, 0]).table() == some[[2, 0, 0]].table()).all()
    noiseless = loaded.renderer("cpu").observe(loaded.scene, None).image
    assert float(((loaded.observation.image - noiseless) / loaded.observation.noise).std()) == pytest.approx(1, 0.05)
    with pytest.raises(InputError, match="rows 0 to 2"):
        catalogue.mocks([3])


def test_batches_join_only_if_they_were_drawn_alike(mocks):
    more = MockGenerator(mocks.config, device="cpu")(2)
    joined = Mocks.join([mocks, replace(more, origin=mocks.origin)])
    assert joined.scene.subhaloes.count.tolist() == [*mocks.scene.subhaloes.count, *more.scene.subhaloes.count]
    with pytest.raises(InputError, match="different settings"):
        Mocks.join([mocks, MockGenerator(device="cpu", **SMALL)(1)])


def test_an_identity_tells_the_lens_and_how_it_is_observed_but_not_its_subhaloes(device, hst):
    def of(index=(1,), **keys):
        return MockGenerator(device=device, **SMALL | keys)(index).identities[-1]

    same = of(), of([0, 5, 1]), of(subhaloes="none"), of(log_m_hm=9), of(reference_instrument="euclid_vis")
    assert set(same) == {"mock:1.2548:2.6926:5c914512497a8609"}
    others = [
        of([2]),
        of(seed=1),
        of(size=42),
        of(multipoles=0.01),
        of(lens_light="none"),
        of(systematics={"psf_error": 0.1}),
        of(population={"signal_to_noise": (60, 300)}),
        of(reference_instrument=hst),
        of(instrument=hst),
        of(instrument=replace(hst, exposure=1e4)),
        of(instrument=replace(hst, psf=replace(hst.psf, blur=0.1))),
    ]
    assert len({same[0], *others}) == 1 + len(others)


def test_a_catalogue_of_format_1_opens_whole(tmp_path):
    mocks = MockGenerator(device="cpu", **SMALL)(3)
    mocks.save(tmp_path / "old.h5")
    with h5py.File(tmp_path / "old.h5", "r+") as file:
        del file["index"], file["drawn_signal_to_noise"]
        file.attrs.update(format_version=1, config=file.attrs["config"].replace('"reference_instrument": null, ', ""))
        assert "reference" not in file.attrs["config"]
    loaded = Mocks.load(tmp_path / "old.h5")
    assert loaded.identities == mocks.identities
    assert (loaded.table() == mocks.table()).all()


@pytest.mark.parametrize("mode", ["r", "r+"])
def test_a_catalogue_opens_while_h5py_holds_it(mocks, saved, mode):
    with h5py.File(saved, mode):
        assert Mocks.load(saved).names == mocks.names


@pytest.mark.parametrize("damage", ["cut", "pixels", "column", "short", "config"])
def test_a_damaged_catalogue_is_refused_by_name(saved, damage):
    with h5py.File(saved, "r+") as file:
        start = file["images"].id.get_chunk_info(2).byte_offset
        if damage == "column":
            del file["lens/slope"]
        if damage == "short":
            file["subhaloes/x"].resize(5, 0)
        if damage == "config":
            file.attrs["config"] = "{"
    content = saved.read_bytes()
    if damage in ("cut", "pixels"):
        saved.write_bytes(content[:start] + (b"" if damage == "cut" else bytes(64) + content[start + 64 :]))
    with pytest.raises(InputError, match=r"mocks\.h5 is damaged"):
        Mocks.load(saved)


def test_a_deeper_exposure_sees_the_same_sources(device, hst):
    keys = {"device": device, "subhaloes": "training", "size": 96}
    usual = MockGenerator(**keys)(4)
    # With the read noise grown as the sky's does, every variance falls by exactly the exposure's factor.
    deep = replace(hst, exposure=10 * hst.exposure, read_noise=10**0.5 * hst.read_noise)
    deeper = MockGenerator(instrument=deep, reference_instrument="hst_acs", **keys)(4)
    torch.testing.assert_close(deeper.scene.source.flux, usual.scene.source.flux, rtol=1e-5, atol=0)
    np.testing.assert_allclose(deeper.signal_to_noise, 10**0.5 * usual.signal_to_noise, rtol=5e-3)
    assert torch.equal(deeper.drawn_signal_to_noise, usual.signal_to_noise)

    euclid = MockGenerator(instrument="euclid_vis", reference_instrument=hst, **keys)
    magnitude = euclid.instrument.zero_point - 2.5 * euclid(4).scene.source.flux.log10()
    np.testing.assert_allclose(magnitude, hst.zero_point - 2.5 * usual.scene.source.flux.log10(), atol=1e-4)

    same = MockGenerator(reference_instrument=replace(hst, psf=hst.kernel.tolist()), **keys)(4)
    assert torch.equal(same.signal_to_noise, usual.signal_to_noise)
    assert same.origin == usual.origin
    torch.testing.assert_close(same.observation.image, usual.observation.image)


def test_indices_are_any_whole_numbers(mocks):
    generator = MockGenerator(device="cpu", subhaloes="none", **SMALL)
    assert generator(np.int64(2)).names == generator(torch.arange(2)).names == ["test-0-0", "test-0-1"]
    assert mocks[np.int64(2)].names == mocks[torch.tensor(2)].names == ["test-3-12"]
    for indices in (0, 2.5, [1.5], [-1], [2**63]):
        with pytest.raises(InputError, match="whole numbers"):
            generator(indices)

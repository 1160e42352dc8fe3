import numpy as np
import pytest
import torch

import simlens as sl

SMALL = {"instrument": "euclid_vis", "split": "test"}


@pytest.mark.parametrize(
    "model, theta",
    [
        ("paper", [[7, 0.02], [9.5, 0.005]]),
        ("standard", [[7, 0.02, 0.5], [-np.inf, 0.005, 2]]),
        ("sidm", [[7, 0.02, 0.5, 0.9], [9, 0.005, 2, 0.1]]),
    ],
)
def test_each_row_is_the_generators_mock_with_its_parameters(device, model, theta):
    simulator = sl.Simulator(dark_matter=model, device=device, **SMALL)
    observation = simulator(torch.tensor(theta, dtype=torch.float64))
    for row, values in enumerate(theta):
        keys = {name: value for name, value in zip(simulator.parameters, values, strict=True) if np.isfinite(value)}
        alone = sl.MockGenerator(dark_matter=model, device=device, **SMALL, **keys)([row]).observation
        assert ((observation.image[row] - alone.image) / alone.noise).square().sum() < 0.05


def test_calls_go_on_to_new_lenses_from_the_training_split():
    simulator = sl.Simulator("log_m_hm", instrument="euclid_vis")
    names = [simulator.mocks([[8], [9]]).names, simulator.mocks([[8]], [7]).names, simulator.mocks([8]).names]
    assert names == [["train-0-0", "train-0-1"], ["train-0-7"], ["train-0-2"]]


def test_bad_parameters_are_named():
    with pytest.raises(sl.InputError, match="needs dark_matter=sidm"):
        sl.Simulator(["collapsed_fraction"])
    simulator = sl.Simulator(["log_m_hm", "f_sub"], **SMALL)
    for theta, message in ([[8, -2]], "f_sub must lie"), ([[np.nan, 0.01]], "log_m_hm"), ([8, 0.01, 1], "a column"):
        with pytest.raises(sl.InputError, match=message):
            simulator(theta)


@pytest.mark.parametrize("subhaloes", ["none", "training"])
def test_only_populations_have_field_haloes(subhaloes):
    ours, papers = (
        sl.MockGenerator(dark_matter=name, subhaloes=subhaloes, **SMALL)(4) for name in ("standard", "paper")
    )
    assert ours.scene.field_haloes is None and torch.equal(ours.observation.image, papers.observation.image)


@pytest.mark.parametrize("model", ["standard", "sidm"])
def test_a_catalogue_holds_every_halo_and_galaxy(tmp_path, model):
    import h5py

    mocks = sl.MockGenerator(dark_matter=model, device="cpu", **SMALL)(12)
    assert mocks.scene.halo_light.flux.any()
    mocks.save(tmp_path / "mocks.h5")
    catalogue, rows = sl.Catalogue(tmp_path / "mocks.h5"), [11, 2, 3, 4, 5, 6, 7, 8]
    assert catalogue.dark_matter == mocks.dark_matter
    torch.testing.assert_close(
        *(mocks.renderer("cpu").image(scene) for scene in (catalogue.scene(rows), mocks.scene[rows]))
    )
    with h5py.File(tmp_path / "mocks.h5") as file:
        first, count, haloes = file["first_field_halo"][3], file["n_field_haloes"][3], mocks.scene.field_haloes[3]
        assert np.array_equal(file["field_haloes/mass"][first : first + count], haloes.mass[haloes.mass > 0])
        assert set(file["field_haloes/redshift"][first : first + count]) == set(haloes.planes.redshift[0].tolist())
        assert np.array_equal(file["n_subhaloes"], mocks.scene.subhaloes.count)

"""The shipped models, through the Python detector."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import stats
from torchvision.models.resnet import Bottleneck, resnet50

from detector.neural.detector import NeuralDetector
from detector.neural.model import model_path
from detector.neural.networks import NETWORKS
from detector.neural.train.images import with_neighbours
from detector.prepare.cutouts import prepare
from simlens import InputError, LensLight, MockGenerator, Renderer, Subhaloes
from simlens.lens_table import read_lens_table
from simlens.observing.psf import distorted

NEARBY = {"z_lens": (0.3, 0.3), "z_source": (1.2, 1.2)}
SHIPPED = {"m1": (0, "hst_acs"), "m2": (0.01, "hst_acs"), "m3": (0.03, "hst_acs"), "euclid_m2": (0.01, "euclid_vis")}


def seeded_scores(name, device):
    """Half of the 32 mocks hold their lens galaxy."""
    sky = dict(zip(("multipoles", "instrument"), SHIPPED[name], strict=True))
    haloes = {"v_max": (50, 158), "r_max": (1.5, 12), "distance": (0.5, 1.5)}
    halves = [
        MockGenerator(device=device, seed=seed, subhaloes="training", training=haloes, lens_light=light, **sky)(16)
        for seed, light in ((5, "subtracted"), (6, "present"))
    ]
    return np.concatenate([NeuralDetector(name, device=device)(half.observation).score for half in halves])


@pytest.fixture(scope="module")
def detector(device):
    return NeuralDetector("m1", device=device, conditions="ideal")


@pytest.fixture(scope="module")
def mocks(device):
    return MockGenerator(device=device, seed=11, subhaloes="none", population=NEARBY)(60)


@pytest.fixture(scope="module")
def clumpy(device, scene, hst):
    """A lens with a subhalo on its brightest arc, and the subhalo's pixel."""
    renderer = Renderer(hst, device)
    row, column = np.unravel_index(int(renderer.image(scene).argmax()), (128, 128))
    subhalo = Subhaloes.of(5e9, (column - 63.5) * 0.05, (row - 63.5) * 0.05, 2.0)
    return renderer.observe(scene.with_subhaloes(subhalo)), (column, row)


def on_the_ring(scene, mass):
    angle, lens = torch.arange(len(scene)) * 2.4, scene.lens
    x, y = lens.x + lens.einstein_radius * angle.cos(), lens.y + lens.einstein_radius * angle.sin()
    return scene.with_subhaloes(Subhaloes.of(mass, x[:, None], y[:, None]))


def test_both_networks_have_50_layers_and_torchvisions_size_at_full_width():
    def blocks(network):
        return [layer for layer in network.modules() if isinstance(layer, Bottleneck)]

    def weights(layers):
        return sum(weight.numel() for layer in layers for weight in layer.parameters())

    reference = blocks(resnet50())
    for kind in NETWORKS.values():
        assert 1 + 3 * len(blocks(kind(8))) + 1 == 50
        assert weights(blocks(kind(64))[1:]) == weights(reference[1:])


@pytest.mark.parametrize("name", SHIPPED)
def test_the_scores_of_seeded_mocks_are_pinned(device, name):
    """A change to the fit that moves these needs new weights, not new numbers here."""
    pinned = np.array(json.loads((Path(__file__).parent / "pinned_scores.json").read_text())[name], float)
    scores = seeded_scores(name, device)
    # A fit that has not settled amplifies rounding, which differs between machines.
    assert np.count_nonzero(~np.isclose(scores, pinned, atol=0.05, equal_nan=True)) <= 3
    assert np.nanmax(pinned) > NeuralDetector(name).threshold


@pytest.mark.parametrize("name", SHIPPED)
def test_a_shipped_model_is_small_and_fully_calibrated(name):
    model = NeuralDetector(name).model
    assert model_path(name).stat().st_size < 4e6
    assert (model.fit.multipoles, model.config["instrument"]) == SHIPPED[name]
    assert model.calibration["ideal"].lenses == 50_000
    assert model.calibration["real"].lenses >= 5_000


def test_subhaloes_are_told_from_smooth_lenses_and_zero_masses_are_not(device, detector, mocks, hst):
    renderer = Renderer(hst, device)
    smooth = detector(renderer.observe(mocks.scene))
    heavy, weightless = (detector(renderer.observe(on_the_ring(mocks.scene, mass))) for mass in (1e10, 0.0))
    assert not smooth.detected.any()
    assert (smooth.status == "ok").sum() >= 58
    assert stats.mannwhitneyu(heavy.score, smooth.score, nan_policy="omit").statistic / 60**2 > 0.8, "the AUC"
    assert heavy.detected.mean() > 0.2
    np.testing.assert_allclose(weightless.score, smooth.score, atol=0.05)


def test_the_blind_fit_finds_the_einstein_radius(detector, mocks):
    fitted = detector.model.score(mocks.observation)[2].features.estimate.lens.einstein_radius.cpu() * 0.05
    assert ((fitted / mocks.scene.lens.einstein_radius - 1).abs() < 0.05).sum() >= 57


def test_a_score_is_the_same_alone_in_a_batch_and_in_any_flux_unit(detector, mocks, clumpy):
    observation, _ = clumpy
    alone = detector(observation)
    batch = detector(type(observation).join([mocks.observation[:6], observation]))
    rescaled = detector(replace(observation, image=1000 * observation.image, noise=1000 * observation.noise))
    assert alone.detected[0]
    assert batch.score[6] == pytest.approx(alone.score[0], abs=0.05)
    assert rescaled.score[0] == pytest.approx(alone.score[0], abs=0.05)


def test_a_detection_is_placed_in_the_pixels_of_any_cutout(detector, clumpy):
    observation, place = clumpy
    crop = {name: getattr(observation, name)[:, 26:-27, 9:-10] for name in ("image", "noise", "mask")}
    for found, corner in ((detector(observation), (0, 0)), (detector(replace(observation, **crop)), (9, 26))):
        assert found.detected[0]
        np.testing.assert_allclose([found.x_pixel[0], found.y_pixel[0]], np.subtract(place, corner), atol=4)


@pytest.mark.parametrize(
    ("shift", "status"), [((4, 2), "ok"), ((-5, 7), "ok"), ((14, -8), "off_centre"), ((0, 26), "off_centre")]
)
def test_a_lens_off_the_middle_is_found_or_refused_but_never_a_detection(detector, mocks, shift, status):
    observation = mocks.observation[:40]
    moved = {name: getattr(observation, name).roll(shift, (1, 2)) for name in ("image", "noise")}
    found = detector(replace(observation, **moved))
    assert not found.detected.any()
    assert (found.status == status).sum() >= 38


def test_masked_pixels_are_ignored(detector, clumpy):
    observation, _ = clumpy
    mask = torch.rand(1, 128, 128, generator=torch.Generator().manual_seed(0)).to(observation.mask.device) < 0.02
    clean, spoiled = (
        detector(replace(observation, mask=mask, image=observation.image + value * mask)) for value in (0, 1e6)
    )
    assert spoiled.detected[0]
    assert spoiled.score[0] == pytest.approx(clean.score[0], abs=1e-3)


def test_what_the_model_is_not_validated_for_gets_a_status(detector, clumpy):
    observation, _ = clumpy
    noise = observation.noise.median().expand_as(observation.noise)
    sky = noise * torch.randn(1, 128, 128, generator=torch.Generator().manual_seed(0)).to(noise.device)
    crop = {name: getattr(observation, name)[:, 50:-50, 50:-50] for name in ("image", "noise", "mask")}
    for changes, status in (
        ({"pixel_scale": 2 * observation.pixel_scale}, "pixel_scale_not_validated"),
        ({"psf": torch.ones_like(observation.psf) / 21**2}, "psf_not_validated"),
        ({"image": sky, "noise": noise}, "signal_to_noise_too_low"),
        ({"image": 0 * sky}, None),
        ({"mask": ~observation.mask}, "signal_to_noise_too_low"),
        (crop, None),
    ):
        found = detector(replace(observation, **changes))
        assert found.status[0] == status if status else found.status[0] != "ok", found.status
        assert not found.detected[0]
        assert np.isnan(found.score[0])


def test_galaxies_that_are_no_lenses_are_never_detections(device, detector, mocks, hst):
    scene = mocks.scene[:40]
    unlensed = replace(
        scene.source,
        flux=8 * scene.source.flux,
        half_light_radius=3 * scene.source.half_light_radius,
        stamp_scale=3 * scene.source.stamp_scale,
    )
    alone = replace(
        scene,
        lens=replace(scene.lens, einstein_radius=1e-6 * scene.lens.einstein_radius),
        source=unlensed,
        light=None,
    )
    found = detector(Renderer(hst, device).observe(alone))
    assert not found.detected.any()
    assert (found.status != "ok").sum() >= 38


def test_a_psf_broader_than_stated_gives_no_detection(device, mocks, hst):
    broader = distorted(hst.kernel[None], torch.tensor([[0.1, 0, 0]]))[0]
    observation = Renderer(replace(hst, psf=broader.tolist()), device).observe(mocks.scene)
    assert not NeuralDetector("m1", device=device)(replace(observation, psf=mocks.observation.psf)).detected.any()


def test_the_fingerprint_follows_the_threshold(device, detector):
    others = [
        NeuralDetector("m1", device=device, conditions="ideal", **keys)
        for keys in ({}, {"false_positive_rate": 0.01}, {"sigma": 5})
    ]
    assert [other.fingerprint == detector.fingerprint for other in others] == [True, False, False]
    assert others[1].threshold < detector.threshold


class Trap:
    def __reduce__(self):
        return print, ("the file was executed",)


def test_a_file_with_a_custom_object_is_refused(tmp_path, capsys):
    torch.save(torch.load(model_path("m1"), weights_only=True) | {"extra": Trap()}, tmp_path / "object.pt")
    torch.save([1], tmp_path / "list.pt")
    (tmp_path / "text.pt").write_text("not a model")
    for name in ("object.pt", "list.pt", "text.pt"):
        with pytest.raises(InputError, match="not a simlens model"):
            NeuralDetector(tmp_path / name)
    assert "executed" not in capsys.readouterr().out


@pytest.mark.parametrize("key", ["about", "finder", "validity", "real"])
def test_a_model_that_lacks_a_key_is_refused_by_name(tmp_path, key):
    contents = torch.load(model_path("m1"), weights_only=True)
    about = json.loads(contents["about"])
    for part in (about, about["calibration"]):
        part.pop(key, None)
    contents["about"] = json.dumps(about)
    torch.save({name: value for name, value in contents.items() if name != key}, tmp_path / "model.pt")
    with pytest.raises(InputError, match=f"model.pt is a damaged simlens model: it lacks '{key}'"):
        NeuralDetector(tmp_path / "model.pt")


def test_the_lens_galaxy_is_subtracted_wherever_it_lies_in_a_mixed_batch(device, scene, hst, clumpy):
    detector, (subtracted, place) = NeuralDetector(device=device), clumpy
    galaxy = replace(scene, source=replace(scene.source, flux=0 * scene.source.flux), light=LensLight.of(1500, 1.0))
    lit = Renderer(hst, device, keep_lens_light=True).observe(galaxy)
    raw = replace(lit, image=lit.image + subtracted.image, noise=lit.noise.hypot(subtracted.noise))
    moved = replace(raw, **{name: getattr(raw, name)[:, 14:, :-10] for name in ("image", "noise", "mask")})
    mixed, alone = detector(type(raw).join([raw, subtracted, raw])), detector(moved)
    assert mixed.detected.all()
    assert alone.detected[0]
    np.testing.assert_allclose(mixed.score[:2], [detector(raw).score[0], detector(subtracted).score[0]], atol=0.05)
    np.testing.assert_allclose([alone.x_pixel[0], alone.y_pixel[0] + 14], place, atol=4)


def test_a_bright_neighbour_is_no_subhalo(device):
    generator = MockGenerator(device=device, seed=12, subhaloes="none", lens_light="present", multipoles=0.01)
    crowded = with_neighbours(generator(24), generator, 1)
    assert not NeuralDetector("m2", device=device)(crowded.observation).detected.any()


def test_real_lenses_are_fitted_from_their_raw_cutouts(real_data):
    """Einstein radii from Bolton et al. (2008). J0959, beside a large galaxy, comes out 5% high by either detector."""
    published = {"J0252": 1.04, "J0737": 1.0, "J0946": 1.38, "J0956": 1.33, "J1023": 1.41, "J1430": 1.52}
    published |= {"J1627": 1.23, "J2238": 1.27, "J2300": 1.24, "J0959": 0.96, "J1205": 1.22}
    model = NeuralDetector("m2").model
    rows = [row for row in read_lens_table(real_data / "slacs" / "lenses.csv") if row.band == "F814W"]
    device = next(model.finder.parameters()).device
    fits = {row.name[:5]: model.score(prepare(row.load()).masked.to(device)) for row in rows}
    for name, radius in published.items():
        _, status, fit = fits[name]
        assert status[0] == "ok", name
        fitted = float(fit.features.estimate.lens.einstein_radius) * 0.05
        assert fitted == pytest.approx(radius, rel=0.06 if name == "J0959" else 0.05), name

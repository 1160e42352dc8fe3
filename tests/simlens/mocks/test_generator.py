import json
import multiprocessing
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from simlens import InputError, MassFunction, MockGenerator, distances
from simlens.dark_matter import concentration
from simlens.dark_matter.mass_function import thermal_relic_mass
from simlens.dark_matter.subhaloes import (
    HaloSettings,
    Host,
    TrainingHaloes,
    assemble,
    draw_population,
    draw_training,
    mean_population,
    radii,
)
from simlens.lensing.halo_field import AngularHaloes, direct_deflection
from simlens.mocks.populations import UNIFORMS, Population, draw_lenses
from simlens.runtime.seeds import Stream
from simlens.runtime.tables import read_table
from simlens.sources.library import SPLITS

HOST = Host(0.1, -0.2, 1.1, 1e12, 5.0, 8e10, 67.74)


def lenses(library, hst, count=20_000, multipoles=0.0, **keys):
    uniforms = np.random.default_rng(0).random((count, UNIFORMS))
    small = type(library)(library.stamps[:1], library.half_light_radius[:1], library.names[:1], library.splits[:1])
    return draw_lenses(Population(**keys).resolved(), uniforms, small, np.zeros(1), distances(), hst, multipoles)


def test_the_counts_of_oriordans_table_2():
    counts = [746 * MassFunction(log_m_hm=m).above() / MassFunction().above() for m in np.arange(6, 11.1, 0.5)]
    np.testing.assert_allclose(counts, [615.5, 489.3, 346.9, 225.5, 138.6, 82.3, 47.8, 27.5, 15.6, 8.9, 5.0], atol=0.06)
    assert 0.01 / MassFunction(0.01).above() == pytest.approx(1.946e7, rel=1e-3)
    assert thermal_relic_mass(np.log10(3e8)) == pytest.approx(3.3)


@given(log_mass=st.floats(6, 11), log_m_hm=st.none() | st.floats(5, 12))
def test_counts_invert_and_warm_models_have_fewer(log_mass, log_m_hm):
    function = MassFunction(0.02, log_m_hm)
    assert function.log_mass_at(function.above(log_mass)) == pytest.approx(log_mass, abs=1e-9)
    assert function.above(log_mass) <= MassFunction(0.02).above(log_mass)
    assert MassFunction(0.02, log_m_hm, log_mass).above() == function.above(log_mass)


def test_a_population_follows_its_mass_function_and_fills_the_disc():
    random, function = np.random.default_rng(0), MassFunction(0.03, None, 7)
    draws = [draw_population(random, HOST, HaloSettings(), function) for _ in range(300)]
    counts, (mass, radius, x, y) = np.array([draw.shape[1] for draw in draws]), np.hstack(draws)
    expected = 0.03 * 1e12 * (1e7**-0.9 - 1e11**-0.9) / 0.9 / ((1e11**0.1 - 1e6**0.1) / 0.1)
    assert counts.mean() == pytest.approx(expected, abs=3 * np.sqrt(expected / 300))
    assert counts.var() == pytest.approx(expected, rel=0.25)
    assert stats.kstest(mass / 1e7, stats.truncpareto(0.9, 1e4).cdf).pvalue > 0.001
    assert stats.kstest(np.hypot(x - 0.1, y + 0.2) ** 2 / 2.2**2, "uniform").pvalue > 0.001
    assert stats.kstest(np.arctan2(y + 0.2, x - 0.1), stats.uniform(-np.pi, 2 * np.pi).cdf).pvalue > 0.001
    np.testing.assert_allclose(radius, concentration.r_max(mass))


def test_training_draws():
    drawn = draw_training(
        np.random.default_rng(0).spawn(4000), Host.join([HOST] * 4000), HaloSettings(), TrainingHaloes()
    )
    shares = np.bincount(drawn.count) / 4000
    np.testing.assert_allclose(shares, [0.5, 0.125, 0.125, 0.125, 0.125], atol=0.025)
    mass, r_max = (column[drawn.mass > 0].numpy() for column in (drawn.mass, drawn.radius))
    v_max = np.sqrt(4.3009e-6 * mass / r_max)
    assert stats.kstest(v_max, stats.loguniform(10, 158).cdf).pvalue > 0.001
    assert stats.kstest(r_max, stats.loguniform(1, 28).cdf).pvalue > 0.001
    assert abs(stats.spearmanr(v_max, r_max).statistic) < 0.05


def test_concentration_options():
    mass = np.full(4000, 1e8)
    usual = radii(mass, HOST, HaloSettings(), log_m_hm=9)
    np.testing.assert_allclose(radii(mass, HOST, HaloSettings(concentration_factor=3)), usual / 3)
    np.testing.assert_allclose(radii(mass, HOST, HaloSettings(warm_concentrations=True), 9), usual * 601**0.17)
    scattered = np.log10(radii(mass, HOST, HaloSettings(scatter=0.15), random=np.random.default_rng(0)) / usual)
    assert (scattered.mean(), scattered.std()) == pytest.approx((0, 0.15), abs=0.01)


def test_the_tidal_radius_of_the_subhalo_in_j0946():
    geometry = distances().geometry(0.222, 0.609)
    host = Host(0, 0, 1.38, 1, float(geometry.kpc_per_arcsec), float(geometry.critical_density), 67.74)
    assert radii(np.array([3.51e9]), host, HaloSettings(profile="pseudo_jaffe")) == pytest.approx(1.1, abs=0.08)


def test_the_sheet_and_the_smoothed_population_have_the_mean_mass_of_real_ones(device, scene):
    (host,), function = Host.all_of(scene, 67.74), MassFunction(0.01, None, 9)
    settings, turn = (
        HaloSettings(compensate=True),
        torch.polar(torch.ones(64), torch.arange(64) * np.pi / 32).to(device),
    )

    def mass_inside(row):
        haloes = AngularHaloes.of(assemble([row], [host], settings), scene.geometry).to(device)
        x, y = direct_deflection(
            haloes,
            (host.x + 2.2 * turn.real)[None, None].double(),
            (host.y + 2.2 * turn.imag)[None, None].double(),
        )
        return float((x * turn.real + y * turn.imag).mean()) * np.pi * 2.2 * host.critical_density

    many = draw_population(np.random.default_rng(0), host, settings, MassFunction(300.0, None, 9))
    smoothed = mean_population(host, settings, function)
    sheet = float(assemble([smoothed], [host], settings, function).sheet)
    assert -sheet * np.pi * 2.2**2 == pytest.approx(mass_inside(smoothed), rel=0.01)
    assert mass_inside(many) / 30_000 == pytest.approx(mass_inside(smoothed), rel=0.05)


def test_the_collett_population_is_near_his_catalogue(library, hst):
    scene, signal_to_noise = lenses(library, hst)
    for values, published, tolerance in (
        (scene.geometry.z_lens, [0.35, 0.53, 0.86], 0.09),
        (scene.geometry.z_source, [1.21, 1.97, 2.86], 0.22),
        (scene.lens.einstein_radius, [0.88, 1.05, 1.32], 0.04),
        (scene.lens.axis_ratio, [0.66, 0.76, 0.89], 0.06),
        (scene.source.half_light_radius, [0.05, 0.13, 0.33], 0.03),
    ):
        np.testing.assert_allclose(np.percentile(values, [16, 50, 84]), published, atol=tolerance)
    assert 0.8 <= scene.lens.einstein_radius.min() < scene.lens.einstein_radius.max() <= 1.6
    assert scene.lens.axis_ratio.min() >= 0.5
    assert 50 <= signal_to_noise.min() < signal_to_noise.max() <= 300
    assert (
        torch.hypot(scene.source.x - scene.lens.x, scene.source.y - scene.lens.y) < 0.205 * scene.lens.einstein_radius
    ).all()
    assert float(scene.host_mass.mean()) * MassFunction().above() == pytest.approx(370, rel=0.2)


def test_wide_priors_and_multipole_levels(library, hst):
    scene, _ = lenses(library, hst, 3000, 0.03, model="wide")
    assert stats.kstest(scene.lens.einstein_radius, stats.uniform(0.7, 1).cdf).pvalue > 0.001
    assert stats.kstest(scene.lens.multipole_amplitude.ravel(), stats.uniform(0, 0.03).cdf).pvalue > 0.001
    assert (scene.geometry.z_source > scene.geometry.z_lens).all()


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
    generator = MockGenerator(device=device, **RELEASED[case]["keys"])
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

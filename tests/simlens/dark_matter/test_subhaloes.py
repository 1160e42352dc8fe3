import numpy as np
import pytest
import torch
from scipy import stats

from simlens import MassFunction, distances
from simlens.dark_matter import concentration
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

HOST = Host(0.1, -0.2, 1.1, 1e12, 5.0, 8e10, 67.74)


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

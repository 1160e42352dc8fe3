from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from detector.fit import macro
from detector.fit.cells import Cells, Pyramid
from detector.fit.inversion import Inversion, Prior, node_images
from detector.fit.matched_filter import SIZE, SPACING, Frame, matched_filter, templates
from detector.fit.smooth import Estimate, fit_smooth
from detector.fit.source_grid import SourceGrid
from detector.neural.fit_settings import FitSettings
from detector.prepare.pixels import Pixels
from simlens import Lens, Renderer, Subhaloes
from simlens.lensing.ray_tracing import smooth_deflection
from simlens.observing.psf import convolve


def cells_of(observation, counts=(240, 88, 112)):
    pixels, zero = Pixels.of(observation), torch.zeros(len(observation), device=observation.image.device)
    return pixels, Cells.choose(Pyramid(pixels, zero, zero, zero + 22), counts)


def fit_from_nearby(observation, scene, multipoles=0):
    start = macro.as_parameters(scene.lens, 0.05) + torch.tensor([0.02, -0.08, 0.03, -0.03, 0.5, -0.5, 0.01, 0.01])
    start, config = start.to(observation.image.device).expand(len(observation), -1), FitSettings()
    stages = config.quick + config.second + config.fine
    return fit_smooth(Pixels.of(observation), Estimate.starting(start, multipoles), stages, multipoles)


@given(strength=st.floats(-3, 3), seed=st.integers(0, 99))
def test_the_sparse_solver_matches_dense_least_squares(device, strength, seed):
    """A 6×6 source, a third of whose nodes no ray reaches."""
    random = torch.Generator().manual_seed(seed)
    index, weight = (
        torch.randint(24, (1, 4, 50), generator=random),
        torch.rand(1, 4, 50, generator=random).double(),
    )
    blur, data = (
        torch.rand(1, 50, 50, generator=random).double(),
        torch.randn(1, 1, 50, generator=random).double(),
    )
    neighbours = torch.stack([torch.arange(36), (torch.arange(36) + 1) % 36])
    coefficient = 10**strength * torch.tensor([[1.0], [-0.5]]).double().expand(1, 2, 36)
    lensing = torch.zeros(36, 50).double().scatter_add_(0, index[0], weight[0])
    images = node_images(lensing[None].to(device), blur.to(device))
    inversion = Inversion(images, Prior(neighbours.to(device), coefficient.to(device), 36))
    source, residual = inversion.solve(data.to(device))

    design = torch.cat(
        [(lensing @ blur[0]).T, 10**strength * (torch.eye(36) - 0.5 * torch.eye(36).roll(1, 1)).double()]
    )
    stacked = torch.cat([data[0, 0], torch.zeros(36)])
    expected = torch.linalg.lstsq(design, stacked[:, None]).solution[:, 0]
    torch.testing.assert_close(source[0, 0].cpu(), expected, atol=1e-6, rtol=1e-5)
    torch.testing.assert_close(residual[0, 0].cpu(), stacked - design @ expected, atol=1e-6, rtol=1e-5)


def test_cells_tile_without_overlap_and_blur_as_the_psf_does(device, scene, hst):
    kernel = np.random.default_rng(0).random((7, 7))
    observation = Renderer(replace(hst, size=(70, 93), psf=kernel.tolist()), device).observe(scene)
    pixels, cells = cells_of(observation)
    boxes = ((pixels.x - cells.x[0, :, None, None]).abs() < cells.side[0, :, None, None] / 2) & (
        (pixels.y[:, None] - cells.y[0, :, None, None]).abs() < cells.side[0, :, None, None] / 2
    )
    assert boxes.sum(0).max() == 1
    assert boxes.sum() == 240 * 16
    means = convolve(boxes.float(), observation.psf).flatten(1) @ boxes.flatten(1).float().T / cells.side**2
    torch.testing.assert_close(cells.blur[0], means * cells.root_weight, atol=1e-5, rtol=0)


def test_the_source_gradient_is_the_derivative_of_the_basis(device, scene, hst):
    _, cells = cells_of(Renderer(hst, device).observe(scene))
    cells = replace(cells, brightness=cells.brightness * (torch.arange(840, device=device) % 2))
    rays = macro.trace(macro.as_parameters(scene.lens, 0.05).to(device), *cells.rays())
    grid = SourceGrid.under(rays, cells, 20)
    node = torch.arange(20, device=device) - 9.5
    source = torch.exp(-(node**2 + 2 * node[:, None] ** 2) / 20).view(1, -1)
    dark = (cells.brightness == 0)[0]
    for axis in (0, 1):
        # Moving only dark cells leaves the grid where it is.
        moved = rays.clone()
        moved[:, axis, :, dark] += 0.01
        change = source @ (SourceGrid.under(moved, cells, 20).lensing - grid.lensing)[0] / 0.01
        expected = grid.gradient(source)[:, axis]
        assert (change - expected)[:, dark].norm() < 0.05 * expected[:, dark].norm()


def test_the_evidence_of_one_datum_is_the_gaussian_marginal(device):
    one = torch.ones(1, 1, 1, dtype=torch.float64, device=device)
    inversion = Inversion(one, Prior(torch.zeros(1, 1, dtype=torch.long, device=device), one, 1))
    log_evidence = inversion.log_occam_factor() - inversion.solve(one)[1].square().sum() / 2 - np.log(2 * np.pi) / 2
    assert float(log_evidence) == pytest.approx(-1.515512, abs=1e-6)


def test_the_fits_multipoles_are_the_renderers(device):
    amplitude, angle = np.array([0.01, 0.02, 0.03]), np.array([0.3, 1.0, 2.0])
    lens = Lens.of(
        20.0, slope=2.2, axis_ratio=0.7, position_angle=0.4, multipole_amplitude=amplitude, multipole_angle=angle
    )
    x, y = 30 * torch.rand(2, 1, 50, generator=torch.Generator().manual_seed(0)).to(device) - 15
    lumpy, plain = (torch.stack(smooth_deflection(lens.to(device, torch.float32), x, y, 9, top), 1) for top in (4, 0))
    phase = np.array([1, 3, 4]) * (angle + 0.4)
    parts = x.new_tensor(np.concatenate([amplitude * np.cos(phase), amplitude * np.sin(phase)]))
    moves = macro.multipole_moves(Estimate.starting(macro.as_parameters(lens, 1), 0.03).parameters.to(device), x, y)
    torch.testing.assert_close((parts[:, None, None] * moves).sum(1), (plain - lumpy)[:, :, 0], atol=1e-4, rtol=0)


def test_the_fit_finds_the_lens_and_leaves_noise(device, scene, hst):
    fit = fit_from_nearby(Renderer(hst, device).observe(scene[[0] * 6]), scene)
    lens = macro.as_lens(fit.parameters.cpu())
    np.testing.assert_allclose(lens.einstein_radius * 0.05, 1.1, rtol=0.01)
    np.testing.assert_allclose(lens.axis_ratio, 0.7, atol=0.05)
    assert 0.75 < fit.residual.square().mean() < 1, "noise, less what the source absorbs"


def test_the_matched_filter_has_unit_variance_on_noise(device, scene, hst):
    fit = fit_from_nearby(Renderer(hst, device).observe(scene[[0] * 48]), scene)
    variance = matched_filter(fit, Frame.of(fit), (0.07,), 32)[0].square().mean((1, 2, 3))
    assert float(variance.mean()) == pytest.approx(1, abs=2 * float(variance.std()) / 48**0.5)


def test_the_matched_filter_predicts_and_finds_a_subhalo(device, scene, hst):
    renderer = Renderer(hst, device)
    row, column = np.unravel_index(int(renderer.image(scene).argmax()), (128, 128))
    x, y, mass = (column - 63.5) * 0.05, (row - 63.5) * 0.05, 3e9
    clumpy = scene.with_subhaloes(Subhaloes.of(mass, x, y, 0.1 * 1.1 * 2.16258 * float(scene.geometry.kpc_per_arcsec)))
    fit = fit_from_nearby(renderer.observe(clumpy), scene)
    significance = matched_filter(fit, Frame.of(fit), (0.1,), 256)[0][0, 0].cpu()
    peak = np.unravel_index(int(significance.argmax()), (SIZE, SIZE))
    np.testing.assert_allclose((np.array(peak) - (SIZE - 1) / 2) * SPACING * 1.1, [y, x], atol=0.2)
    place = (fit.parameters.new_tensor([x, y]) / 0.05 - fit.parameters[:, 4:6]) / fit.parameters[:, :1].exp()
    found, reach = fit.solution.loose.test(templates(fit, place[None], place.new_tensor([0.1])))
    expected = reach * mass / (np.pi * float(scene.geometry.critical_density) * 1.1**2)
    assert significance[peak] > 8
    assert float(found / expected) == pytest.approx(1, abs=0.35)


def test_multipoles_in_the_fit_absorb_those_of_the_lens(device, scene, hst):
    lumpy = replace(scene, lens=replace(scene.lens, multipole_amplitude=torch.tensor([[0.0, 0.04, 0.04]]).double()))
    observation = Renderer(hst, device).observe(lumpy)
    plain, allowed = (fit_from_nearby(observation, scene, multipoles=level) for level in (0, 0.05))
    peaks = [float(matched_filter(fit, Frame.of(fit), (0.25,), 64)[0].max()) for fit in (plain, allowed)]
    assert peaks[0] > 8
    assert peaks[1] < 4.5


def test_exact_templates_agree_with_the_maps(device, scene, hst):
    fit = fit_from_nearby(Renderer(hst, device).observe(scene), scene)
    significance, reach = (
        maps[0, 0, 4:20:3, 4:20:3].flatten() for maps in matched_filter(fit, Frame.of(fit), (0.3,), 800)
    )
    axis = (torch.arange(4, 20, 3, device=device) - (SIZE - 1) / 2) * SPACING
    places = torch.cartesian_prod(axis, axis).flip(1)[None]
    exact_significance, exact_reach = fit.solution.loose.test(templates(fit, places, places.new_full((36,), 0.3)))
    assert float((exact_reach[0] / reach).median()) == pytest.approx(1, abs=0.1)
    assert float((exact_significance[0] - significance).abs().median()) < 0.2


def test_a_signal_does_not_count_towards_the_filters_noise(device, scene, hst):
    fit = fit_from_nearby(Renderer(hst, device).observe(scene), scene)
    significance, reach = matched_filter(fit, Frame.of(fit), (0.1,), 16)
    fit.solution.loose.residual.mul_(10)
    louder, same = matched_filter(fit, Frame.of(fit), (0.1,), 16)
    torch.testing.assert_close(same, reach)
    torch.testing.assert_close(louder, 10 * significance, atol=0.01, rtol=1e-3)

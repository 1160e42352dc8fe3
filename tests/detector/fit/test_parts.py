"""The parts of the modeller, against closed forms and finite differences."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import simlens as sl
from detector.fit import macro, ripples
from detector.fit.inversion import Inversion, Prior, SideBySide
from detector.fit.mass import Companion, MassModel
from detector.fit.model import Model
from detector.fit.settings import Detail
from detector.fit.view import View
from detector.prepare.band import Band
from detector.prepare.cutouts import Hints


@given(seed=st.integers(0, 99), radius=st.floats(4, 60))
def test_ripples_are_the_gradient_of_their_potential(seed, radius):
    """θ_E² u lnᵏ(u) cos(mφ) / m², where the logarithm levels off within u = 0.2."""
    places = (radius * torch.randn(2, 30, generator=torch.manual_seed(seed)).double()).requires_grad_()
    u, angle = places.norm(dim=0) / radius, torch.atan2(places[1], places[0])
    expected = [
        torch.autograd.grad(
            (radius**2 * u * ((u**2 + 0.04).log() / 2) ** k * wave(m * angle) / m**2).sum(), places, retain_graph=True
        )[0]
        for wave in (torch.cos, torch.sin)
        for k, m in ripples.MODES
    ]
    ours = ripples.deflections(*places.detach()[:, None], places.new_tensor([radius]))
    torch.testing.assert_close(ours[0], torch.stack(expected))


@given(seed=st.integers(0, 99))
def test_inversions_side_by_side_solve_the_block_diagonal_problem(device, seed):
    random = torch.manual_seed(seed)
    first, second, precision, data = (
        torch.rand(shape, generator=random).double().to(device) + 0.1 for shape in ((5, 12), (8, 7), (13,), (19,))
    )
    parts = [
        Inversion(images[None], Prior(torch.arange(len(root), device=device)[None], root[None, None], len(root)))
        for images, root in zip((first, second), precision.split([5, 8]), strict=True)
    ]
    source, residual = SideBySide(parts).solve(data[None, None])
    design, stacked = torch.cat([torch.block_diag(first, second).T, precision.diag()]), torch.cat([data, 0 * precision])
    expected = torch.linalg.pinv(design) @ stacked
    torch.testing.assert_close(source[0, 0], expected)
    torch.testing.assert_close(residual[0, 0], stacked - design @ expected)


@pytest.mark.parametrize("band", range(3))
def test_the_moves_of_a_bands_rays_are_the_derivatives_of_their_landing(scene, device, band):
    """For the power law, the placing of three bands, and a companion."""
    lens = macro.as_parameters(scene.lens, 0.05).double().to(device)
    count = MassModel(lens, lens, bands=3).band_offset(2).stop - macro.COUNT
    rest = lens.new_tensor([[*np.linspace(-0.02, 0.02, count), 2, 35, 5]])
    parameters = torch.cat([lens, rest], 1)
    mass = MassModel(parameters, torch.ones_like(parameters), 0, 3, (Companion(),))
    angle = torch.arange(40, device=device).double()[None]
    x, y = (12 + angle / 3) * angle.cos(), (12 + angle / 3) * angle.sin()
    moves = mass.linearised(parameters, x, y, x.new_zeros(1, 0, 2, 40), band)[1][0]
    for move, step in zip(moves, 1e-5 * torch.eye(len(moves), device=device), strict=True):
        ahead, behind = (mass.landing(parameters + side * step, x[:, None], y[:, None], band) for side in (1, -1))
        expected = (ahead - behind)[0, :, 0] / 2e-5
        assert (move - expected).norm() <= 0.03 * expected.norm()


def test_the_splines_picture_and_gradient_agree_with_their_lensing_matrix(scene, hst, device):
    band = Band.of(sl.Renderer(hst, device).observe(scene).cropped(72), Hints())
    view, lens = View.of(band, band, np.eye(2)), macro.as_parameters(scene.lens, 0.05).to(device)
    model = Model.laid([view], MassModel(lens, torch.ones_like(lens)), lens, Detail(30, (200, 100, 80), 200)).adapted()
    (lensed,), (source,) = model.solution.lensed, model.sources
    points = source.placed.points[0]

    def by_matrix(points):
        index, share = source.basis._stencils(points)
        return (share * amplitudes[index]).sum(0)

    amplitudes = lens.new_zeros(source.basis._count).index_put_((source.basis.chosen,), lensed.source[0])
    expected = (lensed.source @ lensed.placed.lensing)[0, 0]
    torch.testing.assert_close(by_matrix(points), expected, atol=1e-4, rtol=1e-4)
    assert (source.basis.brightness(lensed.source, points).mean(0) - expected).norm() < 0.01 * expected.norm()
    for slope, step in zip(lensed.gradient[0], 0.02 * torch.eye(2, device=device)[..., None, None], strict=True):
        difference = (by_matrix(points + step) - by_matrix(points - step)) / 0.04
        assert (slope - difference).norm() < 0.05 * difference.norm()

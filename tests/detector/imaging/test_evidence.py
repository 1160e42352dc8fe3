"""The evidence of either source basis, and the criteria for a detection."""

import math
from dataclasses import replace
from typing import get_args

import numpy as np
import pytest
import torch
from scipy import stats

import simlens
from detector.fit import freedoms, macro
from detector.fit.delaunay import Triangles
from detector.fit.inversion import Inversion
from detector.fit.mass import MassModel
from detector.fit.model import Model
from detector.fit.settings import EFFORTS, Detail, Form, ModelSettings
from detector.fit.solution import traced
from detector.fit.view import View
from detector.imaging.corrections import Clump, Corrections
from detector.imaging.mass import KINDS, Halo, deprojected, host_of
from detector.imaging.nested import confirm
from detector.imaging.search import Comparison
from detector.imaging.verdict import judge
from detector.prepare.band import Band
from detector.prepare.cutouts import Hints

CONFIG, DETAIL = ModelSettings(multipoles=0), Detail(24, (70, 40, 30), 60)
BASES = ("best", *get_args(Form))


@pytest.fixture(scope="module")
def smooth(scene, device):
    """A coarse fit, from the true smooth lens, to an image with a subhalo."""
    subhalo = simlens.Subhaloes.of(2e10, 0.9, 0.6)
    camera = replace(simlens.load_instrument("euclid_vis"), size=40)
    band = Band.of(simlens.Renderer(camera, device).observe(scene.with_subhaloes(subhalo), 0), Hints())
    view, waves = View.of(band, band, np.eye(2), 2), freedoms.least_widths(0)[freedoms.GROUPS]
    mean, width = macro.prior(view.tensor([0.1]), 0)
    mean, width, start = (
        torch.cat([main.to(device), view.tensor([rest])], 1)
        for main, rest in ((mean, 0 * waves), (width, waves), (macro.as_parameters(scene.lens, 0.1), 0 * waves))
    )
    return Model.laid([view], MassModel(mean, width, len(waves)), start, DETAIL).adapted(2).optimised()


@pytest.fixture(scope="module")
def comparison(smooth):
    view = smooth.views[0]
    places = view.tensor(np.column_stack([view.grid.real.ravel(), view.grid.imag.ravel()]))
    halo = Halo("nfw", host_of(smooth, CONFIG.cosmology), 0.1, places)
    return Comparison(smooth, halo.put_in(smooth, view.tensor([10.2, 9, 6])).optimised(), 400, CONFIG)


def with_basis(model, basis):
    return model.recut(model.views, replace(DETAIL, regularisation=basis), same_cells=True).adapted()


def moved(solution, widths):
    return replace(solution, parameters=solution.parameters + widths * solution.mass.width)


def dense_marginal(lensed, strength=1.0):
    """ln N(data; 0, 1 + M S Mᵀ), less the noise's normalisation, where S is the prior covariance of the unknowns."""
    images, data, coefficient = (
        one[0].double().cpu().numpy() for one in (lensed.inversion.images, lensed.cells.data, lensed.prior.coefficient)
    )
    nodes, rows = lensed.prior.nodes, np.zeros((coefficient.shape[1], lensed.prior.nodes))
    np.add.at(rows, (np.arange(len(rows)), lensed.prior.index.cpu().numpy()), coefficient)
    root = np.linalg.qr(rows * math.sqrt(strength), "r").T
    modes, values, _ = np.linalg.svd(np.vstack([np.linalg.solve(root, images[:nodes]), images[nodes:]]).T)
    sigma = np.sqrt(1 + np.pad(values, (0, len(data) - len(values))) ** 2)
    return stats.norm(0, sigma).logpdf(modes.T @ data).sum() + len(data) * math.log(math.tau) / 2


@pytest.mark.parametrize("basis", BASES)
def test_the_evidence_is_the_dense_gaussian_marginal(smooth, basis):
    """In double precision, so that priors far from the best one can be tried."""
    (lensed,) = with_basis(smooth, basis).solution.lensed
    prior, images = replace(lensed.prior, coefficient=lensed.prior.coefficient.double()), lensed.inversion.images
    for strength in (1e-6, 1, 1e6):
        scaled = prior.scaled(strength).extended(images.shape[1] - prior.nodes)
        inversion = Inversion(images.double(), scaled)
        evidence = (
            inversion.log_occam_factor() - inversion.solve(lensed.cells.data.double()[None])[1].square().sum() / 2
        )
        assert float(evidence) == pytest.approx(dense_marginal(lensed, strength), abs=1e-4)


@pytest.mark.parametrize("basis", BASES)
def test_the_posterior_is_the_evidence_times_the_gaussian_prior(smooth, basis):
    """In the fit's own single precision."""
    off = moved(with_basis(smooth, basis).solution, 0.1)
    prior = torch.distributions.Normal(off.mass.mean, off.mass.width)
    log_prior = float((prior.log_prob(off.parameters) - prior.log_prob(prior.mean)).sum())
    assert float(off.log_peak + off.chi_squared / 2) == pytest.approx(log_prior, rel=1e-5)
    assert float(off.log_posterior) - log_prior == pytest.approx(dense_marginal(off.lensed[0]), abs=0.02)


def test_source_pixels_that_no_ray_reaches_leave_the_evidence_finite(smooth):
    (layer,) = smooth.solution.layers
    rays = traced(layer.cells, layer.waves, smooth.mass, smooth.parameters, 0, 3)
    layer = replace(layer, basis=Triangles.laid(rays, layer.cells, 500, "curvature"), supersampling=1)
    one = replace(smooth.solution, layers=(layer,))
    assert (one.lensed[0].placed.lensing.sum(2) == 0).any()
    assert one.log_evidence.isfinite()


@pytest.mark.parametrize("form", get_args(Form))
def test_a_meshs_regularisation_is_as_strong_as_the_evidence_prefers(smooth, form):
    (lensed,) = with_basis(smooth, form).adapted().solution.lensed
    assert dense_marginal(lensed) > max(dense_marginal(lensed, 0.7), dense_marginal(lensed, 1.4))


def lumpy(comparison, basis):
    """A little off its optimum, with multipoles, ripples and a halo."""
    return moved(freedoms.with_widths(with_basis(comparison.clumpy, basis), np.full(4, 0.01)).solution, 0.02)


def differences(solution, quantity):
    """[K, ...] per prior width of each parameter."""
    steps = 3e-3 * torch.eye(solution.parameters.shape[1], device=solution.parameters.device)
    return torch.cat([quantity(moved(solution, step)) - quantity(moved(solution, -step)) for step in steps]) / 6e-3


def test_the_gradient_is_the_derivative_of_the_evidence(comparison):
    off = lumpy(comparison, "best")
    expected = differences(off, lambda one: one.log_posterior).cpu().numpy()
    np.testing.assert_allclose(
        off.tight.pull[0, : len(expected)].cpu(), expected, rtol=0.02, atol=0.01 * np.abs(expected).max()
    )


@pytest.mark.parametrize(("basis", "error"), [("best", 0.1), ("curvature", 0.5)])
def test_the_responses_are_the_derivatives_of_the_image_of_a_fixed_source(comparison, basis, error):
    """A mesh's slopes are smoothed between its nodes on purpose, so they follow its triangles only roughly."""
    off = lumpy(comparison, basis)
    expected = differences(off, lambda one: off.lensed[0].solved[0] @ one.lensed[0].inversion.images[0])
    assert ((off.responses[0, : len(expected)] - expected).norm(dim=1) < error * expected.norm(dim=1)).all()


def test_nested_sampling_agrees_with_laplace_and_replays_from_its_cache(comparison, monkeypatch):
    monkeypatch.setitem(EFFORTS, "normal", replace(EFFORTS["normal"], medium=DETAIL))
    stored = {}

    def cache(name, compute):
        return stored[name] if name in stored else stored.setdefault(name, compute())

    sampled = confirm(comparison, 50, 0, cache)
    assert sampled.delta_log_evidence == pytest.approx(sampled.laplace, abs=4)
    assert confirm(comparison, 50, 0, lambda name, _: stored[name]).error == sampled.error


def test_deprojection_follows_an_isothermal_host():
    """Along the line of sight, P(z) ∝ 1 / (R² + z²), and the true mass is r / R times the fitted one."""
    depth = np.linspace(0, np.sqrt(100**2 - 1.2**2), 200_001)
    below = np.cumsum(1 / (1.2**2 + depth**2))
    expected = np.hypot(1.2, np.interp([0.16, 0.5, 0.84], below / below[-1], depth)) / 1.2
    np.testing.assert_allclose(deprojected(1.2, np.array([0.16, 0.5, 0.84])), expected, rtol=2e-3)


@pytest.mark.parametrize(
    ("evidence", "freed", "sigma", "mass_ratio", "distance", "is_near", "failed"),
    [
        (50, 15, 2.1, 3.9, 0.49, False, ""),
        (50, 15, 2.1, 0.26, 0, False, ""),
        (49.9, 50, 9, 1, 0, False, "evidence"),
        (50, 14.9, 9, 1, 0, False, "shape"),
        (50, 50, 1.9, 1, 0, False, "corrections"),
        (50, 50, 9, 4.1, 0, False, "consistency"),
        (50, 50, 9, 0.24, 0, False, "consistency"),
        (50, 50, 9, 1, 0.51, False, "consistency"),
        (50, 50, 9, 1, 0, True, "neighbour"),
    ],
)
def test_each_criterion_of_a_detection_has_its_limit(
    comparison, monkeypatch, evidence, freed, sigma, mass_ratio, distance, is_near, failed
):
    """The clump is as weak as `sigma` under only one regularisation, in the last of the four models."""
    weakest, free = iter([9, 9, 9, sigma]), replace(comparison)

    def clump(*_):
        return Clump(np.array([9, 9, next(weakest)]), np.array([1, mass_ratio, 1]), np.array([0, distance, 0]))

    monkeypatch.setattr(Corrections, "clump", clump)
    monkeypatch.setattr(Comparison, "freed", lambda _: free)
    monkeypatch.setattr(Comparison, "delta_log_evidence", property(lambda self: freed if self is free else evidence))
    monkeypatch.setattr(Comparison, "is_near_neighbour", is_near)
    for method in ("optimised", "adapted"):
        monkeypatch.setattr(Model, method, lambda self, *_: self)
    searches, searched = dict.fromkeys(KINDS, comparison), np.ones((40, 40), bool)
    candidate, _ = judge(searches, comparison.smooth.views[0], searched, np.zeros((40, 40)), None)
    assert candidate.failed_criteria == failed

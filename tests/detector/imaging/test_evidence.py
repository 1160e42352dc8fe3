"""The evidence of a Delaunay source, and the criteria for a detection."""

import math
from dataclasses import replace
from typing import get_args

import numpy as np
import pytest
import torch
from scipy import stats

import simlens
from detector.fit.delaunay import Form
from detector.imaging.analysis import _status
from detector.imaging.corrections import Clump, Corrections
from detector.imaging.evidence import LOG_STRENGTHS, Solution, SourcePlane
from detector.imaging.mass import KINDS, deprojected
from detector.imaging.nested import confirm
from detector.imaging.search import Comparison
from detector.imaging.smooth import Hints, ModelSettings, fit_cutout, remeshed
from detector.imaging.verdict import judge


@pytest.fixture(scope="module")
def solution(scene, device):
    subhalo = simlens.Subhaloes.of(2e10, 0.9, 0.6)
    camera = replace(simlens.load_instrument("euclid_vis"), size=40)
    observation = simlens.Renderer(camera, device).observe(scene.with_subhaloes(subhalo), 0)
    with torch.no_grad():
        return fit_cutout(observation, Hints(), ModelSettings(source_pixels=(36,), supersampling=1, multipoles=0))[0]


@pytest.fixture(scope="module")
def clumpy(solution):
    start = solution.parameters.new_tensor([10.2, 9, 6])
    places = solution.parameters.new_tensor(np.stack(solution.cutout.grid, -1).reshape(-1, 2))
    mass = solution.mass.with_halo("nfw", start, places)
    return remeshed(replace(solution, mass=mass, parameters=torch.cat([solution.parameters, start]))).optimised()


@pytest.mark.parametrize("form", get_args(Form))
@pytest.mark.parametrize("strength", [1e-6, 1, 1e6])
def test_the_evidence_is_the_dense_gaussian_marginal(solution, form, strength):
    one = replace(solution, plane=replace(solution.plane, form=form), log_strength=math.log(strength))
    images, data = one._lensing @ one.cutout.light.cpu().numpy(), one.cutout.cells.data[0].cpu().numpy()
    root = one.plane.prior.factorised(one.parameters.new_zeros(1, len(images), len(images)))[0][0].cpu().numpy()
    modes, values, _ = np.linalg.svd(np.linalg.solve(root, images).T / math.sqrt(strength))
    sigma = np.sqrt(1 + np.pad(values, (0, len(data) - len(values))) ** 2)
    dense = stats.norm(0, sigma).logpdf(modes.T @ data).sum() + len(data) * math.log(math.tau) / 2
    assert one.log_evidence == pytest.approx(dense, abs=1e-4)


def test_source_pixels_that_no_ray_reaches_leave_the_evidence_finite(solution):
    plane = SourcePlane.under(solution.cutout, solution.mass, solution.parameters, 500, "curvature", 3)
    one = Solution(replace(plane, supersampling=1), solution.mass, solution.parameters, 0.0)
    assert (one._lensing.sum(1) == 0).any()
    assert math.isfinite(one.log_evidence)


def test_the_gradient_is_the_derivative_of_the_evidence(solution):
    lumpy = solution.with_multipoles(0.01)
    off = lumpy.moved(torch.full_like(lumpy.parameters, 0.02))
    steps = 1e-6 * torch.eye(len(off.parameters), device=off.parameters.device)
    differences = [(off.moved(step).log_posterior - off.moved(-step).log_posterior) / 2e-6 for step in steps]
    np.testing.assert_allclose(off.uphill.cpu(), differences, rtol=0.02, atol=0.01 * np.abs(differences).max())


def test_the_posterior_is_the_evidence_times_the_gaussian_prior(solution):
    prior, off = torch.distributions.Normal(solution.mass.mean, solution.mass.width), solution.moved(0.1)
    log_prior = (prior.log_prob(off.parameters) - prior.log_prob(prior.mean)).sum()
    assert off.log_posterior - off.log_evidence == pytest.approx(float(log_prior))


def test_an_optimum_on_the_edge_of_the_regularisations_range_is_flagged(solution):
    everywhere = np.ones(solution.cutout.pixels.shape, bool)
    assert _status(replace(solution, log_strength=LOG_STRENGTHS[1]), everywhere) == "regularisation_at_limit"
    assert _status(solution, everywhere) != "regularisation_at_limit"


def test_nested_sampling_agrees_with_laplace_and_replays_from_its_cache(solution, clumpy):
    stored = {}

    def cache(name, compute):
        return stored[name] if name in stored else stored.setdefault(name, compute())

    sampled = confirm(Comparison(solution, clumpy, 400), 50, 0, cache)
    assert sampled.delta_log_evidence == pytest.approx(sampled.laplace, abs=4)
    assert confirm(Comparison(solution, clumpy, 400), 50, 0, lambda name, _: stored[name]).error == sampled.error


def test_deprojection_follows_an_isothermal_host():
    """Along the line of sight, P(z) ∝ 1 / (R² + z²), and the true mass is r / R times the fitted one."""
    depth = np.linspace(0, np.sqrt(100**2 - 1.2**2), 200_001)
    below = np.cumsum(1 / (1.2**2 + depth**2))
    expected = np.hypot(1.2, np.interp([0.16, 0.5, 0.84], below / below[-1], depth)) / 1.2
    np.testing.assert_allclose(deprojected(1.2, np.array([0.16, 0.5, 0.84])), expected, rtol=2e-3)


@pytest.mark.parametrize(
    ("evidence", "sigma", "mass_ratio", "distance", "failed"),
    [
        (50, 2.1, 3.9, 0.49, ""),
        (50, 2.1, 0.26, 0, ""),
        (49.9, 9, 1, 0, "evidence"),
        (50, 1.9, 1, 0, "corrections"),
        (50, 9, 4.1, 0, "consistency"),
        (50, 9, 0.24, 0, "consistency"),
        (50, 9, 1, 0.51, "consistency"),
    ],
)
def test_each_criterion_of_a_detection_has_its_limit(
    solution, clumpy, monkeypatch, evidence, sigma, mass_ratio, distance, failed
):
    """The clump is as weak as `sigma` under only one regularisation, in the last of the four models."""
    weakest = iter([9, 9, 9, sigma])

    def clump(*_):
        return Clump(np.array([9, 9, next(weakest)]), np.array([1, mass_ratio, 1]), np.array([0, distance, 0]))

    monkeypatch.setattr(Corrections, "clump", clump)
    monkeypatch.setattr(Comparison, "delta_log_evidence", evidence)
    monkeypatch.setattr(Solution, "optimised", lambda self: self)
    searches, searched = dict.fromkeys(KINDS, Comparison(solution, clumpy, 400)), np.ones((40, 40), bool)
    assert judge(searches, solution.cutout, searched, np.zeros((40, 40)), 0.01, None)[0].failed_criteria == failed

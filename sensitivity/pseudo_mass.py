"""O'Riordan's pseudo-mass function (Eqs 6–8): the population's effect as extra, equivalent subhaloes."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from sensitivity.excess.measurement import ExcessRow
from sensitivity.maps.map import Exposure
from simlens.dark_matter.mass_function import LOG_MASS_RANGE, MassFunction, Shape
from simlens.runtime.storage import read_json, write_json

if TYPE_CHECKING:
    from simlens.runtime.results import Figure

KIND, FORMAT_VERSION = "simlens pseudo-mass function", 2
PARAMETERS = ("n_pop", "log_m_pop", "sigma_pop")
_EDGES = np.linspace(*LOG_MASS_RANGE, 101)
_LOWEST, _HIGHEST = np.array([-np.inf, 7, 0.2]), np.array([1, 11, 2])
"""Flat priors on the sample's mean μ_pop in CDM, log m_pop and σ_pop. The first stops where it cancels μ_sub."""
_WALKERS, _STEPS, _EXTENSIONS = 32, 1500, 8


def population_counts(parameters: np.ndarray, mass_functions: Sequence[MassFunction]) -> np.ndarray:
    """μ_pop per solar mass of host (Eq. 7), [samples, mass functions], for `parameters` [samples, 3]."""
    return parameters[:, :1] * (_boost(parameters) @ _binned(mass_functions))


def _boost(parameters: np.ndarray) -> np.ndarray:
    """Eq. 8 with n_pop = 1, in each mass bin."""
    return np.exp(-((((_EDGES[1:] + _EDGES[:-1]) / 2 - parameters[:, 1:2]) / parameters[:, 2:]) ** 2))


def _binned(mass_functions: Sequence[MassFunction]) -> np.ndarray:
    return -np.diff([function.above(_EDGES) for function in mass_functions]).T


@dataclass(frozen=True)
class PseudoMassFunction:
    """Posterior samples of `PARAMETERS`."""

    samples: np.ndarray
    extra_detections: np.ndarray
    """For each sample, Σ μ_pop over the fitted lenses in CDM: the one combination that the counts measure well."""
    chain_length: float
    """In autocorrelation times. Above 50 the chain has converged."""
    fingerprint: str
    dark_matter: str = "paper"

    @classmethod
    def fit(
        cls,
        rows: Sequence[ExcessRow],
        exposure: Exposure,
        fingerprint: str,
        seed: Sequence[int],
        shape: Shape = "lovell2020",
    ) -> Self:
        """Fit Eq. 6 to the detected counts of `rows` with emcee, running on until the chain converges.

        n_pop spans decades as m_pop and σ_pop vary, so the sampler moves in the mean μ_pop that it gives.
        """
        import emcee

        functions = [MassFunction(row.f_sub, row.log_m_hm, row.log_m_cutoff, shape) for row in rows]
        mu_sub, binned, cold = (
            exposure.expected(functions),
            _binned(functions),
            _binned([MassFunction(rows[0].f_sub, shape=shape)]),
        )
        counts, errors = np.array([(row.detected - row.false_positives, row.detected_error) for row in rows]).T
        relative_mass = exposure.host_mass / exposure.host_mass.mean()
        lowest = np.array([-mu_sub[0].mean(), *_LOWEST[1:]])

        def log_posterior(points: np.ndarray) -> np.ndarray:
            allowed = points.clip(lowest, _HIGHEST)
            boost = _boost(allowed)
            mu_pop = (allowed[:, :1] * (boost @ binned) / (boost @ cold))[..., None] * relative_mass
            predicted = -np.expm1(-np.maximum(mu_sub + mu_pop, 0)).sum(2)
            return np.where((allowed == points).all(1), -(((predicted - counts) / errors) ** 2).sum(1) / 2, -np.inf)

        random = np.random.default_rng(seed)
        walkers = random.uniform([0, *_LOWEST[1:]], [0.01, *_HIGHEST[1:]], (_WALKERS, 3))
        state = emcee.State(walkers, random_state=np.random.RandomState(random.integers(2**32)).get_state())
        sampler = emcee.EnsembleSampler(_WALKERS, 3, log_posterior, vectorize=True)
        state = sampler.run_mcmc(state, 300, store=False)
        for _ in range(_EXTENSIONS):
            state = sampler.run_mcmc(state, _STEPS)
            if (length := sampler.iteration / float(sampler.get_autocorr_time(tol=0).max())) > 50:
                break
        samples = sampler.get_chain(flat=True, thin=sampler.iteration // 100).copy()
        extra = samples[:, 0] * len(relative_mass)
        samples[:, :1] /= exposure.host_mass.mean() * (_boost(samples) @ cold)
        return cls(samples, extra, length, fingerprint, exposure.dark_matter)

    def summary(self) -> dict[str, Any]:
        """16th, 50th and 84th percentiles, and whether the chain converged."""
        columns = dict(zip(PARAMETERS, self.samples.T, strict=True)) | {"extra_detections": self.extra_detections}
        percentiles = {name: np.percentile(values, [16, 50, 84]).tolist() for name, values in columns.items()}
        return percentiles | {"chain_length": self.chain_length, "converged": self.chain_length > 50}

    def save(self, path: str | Path) -> None:
        write_json(path, KIND, FORMAT_VERSION, {"parameters": PARAMETERS, **vars(self)})

    @classmethod
    def load(cls, path: str | Path) -> Self:
        stored = read_json(path, KIND, FORMAT_VERSION)
        return cls(
            np.array(stored["samples"]),
            np.array(stored["extra_detections"]),
            stored["chain_length"],
            stored["fingerprint"],
            stored.get("dark_matter", "paper"),
        )

    def plot(self) -> "Figure":
        """A corner plot. Σ μ_pop stands in for n_pop, whose long tails would hide its bulk."""
        import corner

        from simlens.runtime.results import Figure

        points = np.column_stack([self.extra_detections, self.samples[:, 1:]])
        labels = ["Σ μ$_\\mathrm{pop}$ in CDM", "log$_{10}$ m$_\\mathrm{pop}$", "σ$_\\mathrm{pop}$"]
        figure = Figure(figsize=(6.5, 6.5))
        corner.corner(
            points,
            15,
            labels=labels,
            levels=(0.68, 0.95),
            smooth=1,
            plot_datapoints=False,
            quiet=True,
            fig=figure,
        )
        return figure

"""Posteriors on the mass function."""

from inference.posterior.half_mode import Posterior, plot_posteriors

__all__ = ["Posterior", "plot_posteriors"]

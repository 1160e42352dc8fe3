"""Detection by Bayesian evidence: the gravitational imaging of Vegetti et al. (2014)."""

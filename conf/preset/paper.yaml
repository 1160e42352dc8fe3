# @package _global_
# O'Riordan's brute force, for GPUs: 21 masses at every pixel, and 10,000 populations per lens and experiment.
defaults: [full, _self_]
dark_matter: paper
mapping: ladder
sampling: plain
trials: 26000000

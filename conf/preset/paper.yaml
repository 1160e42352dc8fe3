# @package _global_
# O'Riordan's brute force, for GPUs: 21 masses at every pixel, and 10,000 populations per lens and experiment.
defaults: [full, _self_]
mapping: ladder
sampling: plain
trials: 26000000

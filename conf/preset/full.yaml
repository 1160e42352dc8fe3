# @package _global_
# The benchmark sample, with all 11 of O'Riordan's half-mode masses.
lenses: 100
trials: 200000
half_mode_masses: [6, 6.5, 7, 7.5, 8, 8.5, 9, 9.5, 10, 10.5, 11]
cutoffs: [6.5, 7, 7.5, 8, 8.5, 9, 9.5, 10, 10.5]
other_f_subs: [0.003, 0.03]

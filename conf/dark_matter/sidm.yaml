# @package _global_
# The standard haloes with cores, and collapsed_fraction of them collapsed.
dark_matter: sidm

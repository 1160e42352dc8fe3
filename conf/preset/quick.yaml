# @package _global_
# The settings classes' own defaults: 8 lenses and 2,000 trials.
{}

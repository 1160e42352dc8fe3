# @package _global_
# The settings classes' own defaults: 8 lenses and 3,000 trials.
{}

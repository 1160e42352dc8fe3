# @package _global_
# The settings classes' own defaults: a narrow ResNet-50 on the smooth fit's maps and residuals.
{}

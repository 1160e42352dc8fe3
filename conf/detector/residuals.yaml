# @package _global_
# The default recipe, which changes no key: a narrow network on the smooth fit's maps and statistics.
{}

# @package _global_
# Subhaloes and field haloes, with scatter in concentration and galaxies in the heavy ones.
dark_matter: standard

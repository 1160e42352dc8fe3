# @package _global_
# O'Riordan's model: dark subhaloes alone, without scatter.
dark_matter: paper

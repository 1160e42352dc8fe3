"""Hydra configs and instrument presets."""

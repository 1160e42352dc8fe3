"""Cosmology, scenes and ray tracing."""

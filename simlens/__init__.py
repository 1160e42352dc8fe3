"""Strong-lens physics and data."""

__version__ = "0.1.0"

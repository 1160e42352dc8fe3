"""Lens populations, the mock generator and catalogues."""

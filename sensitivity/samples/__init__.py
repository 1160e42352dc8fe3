"""The lenses that maps and trials are made for."""

"""Deflection fields as pure tensor functions. Angles and deflections are in arcsec."""

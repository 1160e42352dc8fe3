"""Libraries of real galaxies to put behind a lens."""

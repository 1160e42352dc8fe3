"""Instruments, PSFs, noise, the renderer and what it delivers."""

# @package _global_
# No key changes: the PSF is exact, the noise is white, and the lens galaxy is subtracted.
{}

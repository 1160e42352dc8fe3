# @package _global_
# The troubles of real lenses, at their sizes in Hubble's images. docs/mocks.md explains each key.
lens_light: present
multipoles: 0.02
systematics:
  noise_correlation: 0.24
troubles:
  discs: 0.2
  sersic_index: [2.5, 6.0]
  isophote_twist: 0.15
  light_offset: 0.03
  light_ellipticity: 0.08
  ripples: 0.1
  lopsidedness: 0.09
  mass_twist: 0.15
  axis_ratio_gradient: 0.08
  satellites: 0.1
  knots: 0.15
  neighbours: 0.03
  psf_size: [0.0, 0.3]
  psf_ellipticity: 0.04
  noise_scatter: [0.6, 0.8]
  sky_level: 1.0
  sky_slope: 0.1
  shallow: 0.15
  cosmic_rays: 0.15

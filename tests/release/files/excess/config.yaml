command: excess
simlens: 0.1.0
config:
  f_sub: 0.05
  trials: 300
  half_mode_masses:
  - 9.0
  - 10.0
  cutoffs:
  - 9.0
  - 10.0
  cutoff_trials: 0
  other_f_subs: []
  sampling: stratified
  model: null
  false_positive_rate: 0.01
  sigma: null
  conditions: null
  seed: 0
  instrument: hst_acs
  size: null
  sources: null
  cosmology: Planck15
  population:
    model: collett
    z_lens: null
    z_source: null
    einstein_radius: null
    axis_ratio: null
    slope: null
    shear: null
    centre_offset: null
    source_offset: null
    source_radius: null
    signal_to_noise: null
  multipoles: 0.0
  multipole_shape: circular
  lens_light: subtracted
  haloes:
    profile: nfw
    truncation: 5.0
    relation: oriordan2023
    concentration_factor: 1.0
    scatter: 0.0
    warm_concentrations: false
    compensate: false
  systematics:
    noise_correlation: 0.0
    psf_variation: 0.0
    psf_error: 0.0
    galaxy_structure: 0.0
  lenses: 4
  input: mock/catalogue.h5
  calls: 60
  mapping: fast
inputs:
  mock/catalogue.h5: 5e65e53e48dff13558138d922514e88ff44f6d34201794fbbc30ccca850ccd57
  site-packages/detector/neural/models/m1.pt: 5cdecb9ad0114a461ab3a70ffb5fceb1e1300a4dbd0926d364ec384c4e72181c

command: mock
simlens: 0.1.0
config:
  seed: 0
  instrument: hst_acs
  size: 80
  sources: sources.h5
  cosmology: Planck15
  population:
    model: collett
    z_lens: null
    z_source: null
    einstein_radius:
    - 0.9
    - 1.2
    axis_ratio: null
    slope: null
    shear: null
    centre_offset: null
    source_offset: null
    source_radius: null
    signal_to_noise:
    - 400.0
    - 600.0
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
  split: test
  subhaloes: population
  f_sub: 0.05
  log_m_hm: null
  log_m_cutoff: null
  training:
    share: 0.5
    count:
    - 1
    - 4
    v_max:
    - 10.0
    - 158.0
    r_max:
    - 1.0
    - 28.0
    distance:
    - 0.0
    - 2.0
  exact: false
  n: 8
inputs:
  sources.h5: 8c4d7abae180d20dee6ad004dcdb1dde6c81e23c8af63d82fadddc6d986ef764

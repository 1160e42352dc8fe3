command: train
simlens: 0.1.0
config:
  seed: 0
  instrument: hst_acs
  size: 80
  sources: sources.h5
  cosmology: Planck15
  population:
    model: wide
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
    noise_correlation: 0.4
    psf_variation: 0.2
    psf_error: 0.1
    galaxy_structure: 0.15
  input: null
  training:
    share: 0.33
    count:
    - 1
    - 2
    v_max:
    - 35.0
    - 158.0
    r_max:
    - 1.5
    - 24.0
    distance:
    - 0.0
    - 2.0
  learn_systematics: true
  detector:
    input: residuals
    width: 1
    fit:
      multipoles: 0.0
      quick:
      - cells:
        - 80
        - 24
        - 16
        source_size: 8
        steps: 2
        loosening: 1.0
      - cells:
        - 144
        - 44
        - 32
        source_size: 12
        steps: 2
        loosening: 0.2
      second:
      - cells:
        - 176
        - 64
        - 56
        source_size: 14
        steps: 2
        loosening: 0.2
      fine:
      - cells:
        - 240
        - 88
        - 112
        source_size: 20
        steps: 1
        loosening: 0.1
      race:
      - cells:
        - 144
        - 44
        - 32
        source_size: 12
        steps: 4
        loosening: 1.0
      final:
      - cells:
        - 176
        - 64
        - 56
        source_size: 15
        steps: 3
        loosening: 0.2
      - cells:
        - 256
        - 112
        - 128
        source_size: 25
        steps: 1
        loosening: 0.1
      suspect:
        log_odds: 2.0
        misfit: 7.0
      restart:
        log_odds: 4.0
        misfit: 7.0
      probes: 10
  images:
    finder: 160000
    training: 64
    validation: 16
    calibration: 40
    real_calibration: 40
  trainer:
    max_epochs: 5
    batch_size: 16
    learning_rate: 0.003
    weight_decay: 0.05
    schedule: one_cycle
    patience: 10
    precision: null
    devices: 1
  finder_epochs: 5
  start_from: start.pt
inputs:
  sources.h5: 8c4d7abae180d20dee6ad004dcdb1dde6c81e23c8af63d82fadddc6d986ef764
  start.pt: 5cdecb9ad0114a461ab3a70ffb5fceb1e1300a4dbd0926d364ec384c4e72181c

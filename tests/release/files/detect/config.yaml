command: detect
simlens: 0.1.0
config:
  model: null
  false_positive_rate: 0.01
  sigma: null
  conditions: null
  input: mock/catalogue.h5
  seed: 0
inputs:
  mock/catalogue.h5: 5e65e53e48dff13558138d922514e88ff44f6d34201794fbbc30ccca850ccd57
  site-packages/detector/neural/models/m1.pt: 5cdecb9ad0114a461ab3a70ffb5fceb1e1300a4dbd0926d364ec384c4e72181c

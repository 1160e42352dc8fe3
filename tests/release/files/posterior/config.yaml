command: posterior
simlens: 0.1.0
config:
  sensitivity: excess/sensitivity.fits
  detections: detect/detections.csv
  excess: excess/excess.csv
  pseudo_mass_function: null
  score_model: null
  mass_function: half_mode
  heaviest: 40000000000.0
  f_sub: null
  seed: 0
inputs:
  excess/sensitivity.fits: 8f4a1ae8c823dc4d644abb1eba7499878935bfc2e2f7b9fcb07950434bfb4f01
  detect/detections.csv: 0d7ca2276e7d54ab0ea09f0d6cb4dfcb12e465750de1404d7c7daf3bfe137202
  excess/excess.csv: f8849eb3603616547adf1541ff0c2c0b451382fa7655865637deab758d231d4d

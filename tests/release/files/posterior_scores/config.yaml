command: posterior
simlens: 0.1.0
config:
  sensitivity: excess/sensitivity.fits
  detections: detect/detections.csv
  excess: null
  pseudo_mass_function: null
  score_model: excess/score_model.json
  mass_function: half_mode
  heaviest: 40000000000.0
  f_sub: 0.05
  seed: 0
inputs:
  excess/sensitivity.fits: 8f4a1ae8c823dc4d644abb1eba7499878935bfc2e2f7b9fcb07950434bfb4f01
  detect/detections.csv: 0d7ca2276e7d54ab0ea09f0d6cb4dfcb12e465750de1404d7c7daf3bfe137202
  excess/score_model.json: 1c98146ffe73542c76ed9398964a3ffb2c96e4dfa553a47b990320c7b1ae5538

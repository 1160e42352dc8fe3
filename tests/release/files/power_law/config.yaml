command: posterior
simlens: 0.1.0
config:
  sensitivity: imaging/sensitivity.fits
  detections: imaging/imaging.csv
  excess: null
  pseudo_mass_function: null
  score_model: null
  mass_function: power_law
  heaviest: 40000000000.0
  f_sub: null
  seed: 0
inputs:
  imaging/sensitivity.fits: 65fcb160fe8aca55101cec66709ca79f3a5da13c6f70b13b860af9b3f0d74d7a
  imaging/imaging.csv: 0e3582433b6eeb535ac6fb7aaf1cf3fc7cb8490829c0485cc30f73d17e9fc203

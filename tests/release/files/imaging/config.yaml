command: imaging
simlens: 0.1.0
config:
  multipoles: 0.0
  source_pixels:
  - 300
  regularisation: best
  supersampling: 2
  cosmology: Planck15
  evidence: laplace
  live_points: 200
  input: cutouts/with_stars.csv
  seed: 0
inputs:
  cutouts/with_stars.csv: a39cfa893466ba6c9cc654b69ce608512bac6c1d3677bfb59f7cbb2b5525fdca
  cutouts/000000_Ring_.fits: 2c1047169fed46fc003dcf75f1c71d4ef9973067437c291c0a11df1a7603e349

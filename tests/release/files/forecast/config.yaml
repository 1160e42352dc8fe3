command: forecast
simlens: 0.1.0
config:
  instrument: hst_acs
  model: m2
  results: excess
  lenses: 30
  log_m_hm: null
  f_sub: 0.01
  seed: 0
inputs:
  excess/sensitivity.fits: 8f4a1ae8c823dc4d644abb1eba7499878935bfc2e2f7b9fcb07950434bfb4f01
  excess/excess.csv: f8849eb3603616547adf1541ff0c2c0b451382fa7655865637deab758d231d4d

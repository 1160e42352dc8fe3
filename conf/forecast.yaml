# Expected detections and limits on the half-mode mass, against the number of lenses.
#
#   simlens forecast lenses=1000
#   simlens forecast instrument=euclid_vis lenses=100000 log_m_hm=9
#
#   lenses=10000                    the largest survey
#   log_m_hm=null                   the true half-mode mass, as log10 of solar masses; null is cold dark matter
#   instrument=hst_acs|euclid_vis   which shipped results to use; they are for ideal mocks
#   model=m1|m2|m3                  for Hubble, the detector that allows multipoles of 0, 1% or 3%
#   results=FOLDER                  of your own `simlens excess`, for any other instrument or sample
#
# The shipped results are of dark_matter=paper, which has subhaloes alone.
defaults: [base, dark_matter: null, _self_]

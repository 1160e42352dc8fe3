# Expected detections and limits on the half-mode mass, against the number of lenses.
#
#   simlens forecast lenses=1000
#   simlens forecast instrument=euclid_vis lenses=100000 log_m_hm=9
#
#   instrument=hst_acs|euclid_vis   lenses=10000    the largest survey
#   model=m1|m2|m3                  log_m_hm=null   the truth; null is CDM
#   results=FOLDER                  of your own `simlens excess`, for any other instrument or sample
defaults: [base, _self_]

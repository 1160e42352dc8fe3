# Gravitational imaging of raw cutouts: smooth model, subhalo search, potential corrections and sensitivity.
#
#   simlens imaging input=lenses.csv
#   simlens imaging input=lenses.csv evidence=nested multipoles=0.01
#
#   evidence=laplace|nested        nested sampling confirms each candidate
#   multipoles=0                   allowed in the smooth model; candidates are also tried with 1%
#   source_pixels=[300,550,1000]   the evidence picks one, and with regularisation=best its form too
defaults: [base, _self_]

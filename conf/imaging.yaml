# Gravitational imaging of raw cutouts: smooth model, subhalo search, potential corrections and sensitivity.
#
#   simlens imaging input=lenses.csv
#   simlens imaging input=lenses.csv evidence=nested multipoles=0
#
#   evidence=laplace|nested        nested sampling confirms each candidate
#   multipoles=0.01                the largest departure from an ellipse that the smooth lens may have
#   effort=quick|normal|thorough   of the lens modeller
defaults: [base, _self_]

# Maps of the lightest detectable subhalo about each lens.
#
#   simlens sensitivity lenses=8
#   simlens sensitivity input=catalogue.h5 lenses=20 haloes.concentration_factor=3
#   simlens sensitivity input=lenses.csv model=imaging
#
#   lenses=N, or input=CATALOGUE or TABLE   model=m1|m2|m3|imaging|FILE   by default, to suit the lenses
#   calls=600   most calls for a map        false_positive_rate=1e-4      sets the threshold
defaults: [base, _self_]

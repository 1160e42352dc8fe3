# Population trials: how many more detections than the maps expect, and the pseudo-mass function.
#
#   simlens excess lenses=8
#   simlens excess input=catalogue.h5 lenses=20 trials=10000 'half_mode_masses=[7,8,9,10]'
#
#   lenses=N, or input=CATALOGUE or TABLE          half_mode_masses=[8,9,10]   warm experiments
#   trials=2000   detector calls over all          cutoffs=[8,9,10]            CDM without its light haloes
#   calls=600     most calls for a map             f_sub=0.01, model=m1|m2|m3, preset=quick|full|paper
defaults: [base, preset: quick, _self_]

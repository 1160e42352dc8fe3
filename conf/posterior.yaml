# The posterior on the half-mode mass, from maps and detections.
#
#   simlens posterior sensitivity=sensitivity.fits detections=detections.csv
#   simlens posterior sensitivity=sensitivity.fits detections=detections.csv excess=excess.csv f_sub=0.01
#
#   excess=FILE                 the measured excess as the population term
#   pseudo_mass_function=FILE   the paper's population term instead
#   f_sub=null                  null marginalises it, and a number fixes it
defaults: [base, _self_]

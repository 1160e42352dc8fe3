# The posterior on the half-mode mass, from maps and detections.
#
#   simlens posterior sensitivity=sensitivity.fits detections=detections.csv
#   simlens posterior sensitivity=sensitivity.fits detections=detections.csv excess=excess.csv f_sub=0.01
#   simlens posterior sensitivity=imaging/sensitivity.fits detections=imaging/imaging.csv mass_function=power_law
#
#   excess=FILE                 the measured excess as the population term
#   pseudo_mass_function=FILE   the paper's population term instead
#   score_model=FILE            the likelihood of each score, not only of its verdict
#   mass_function=power_law     f and the slope, from `simlens imaging`
#   f_sub=null                  null marginalises it, and a number fixes it
defaults: [base, _self_]

# The posterior on the half-mode mass, from maps and detections.
#
#   simlens posterior sensitivity=sensitivity.fits detections=detections.csv
#   simlens posterior sensitivity=sensitivity.fits detections=detections.csv excess=excess.csv f_sub=0.01
#   simlens posterior sensitivity=imaging/sensitivity.fits detections=imaging/imaging.csv mass_function=power_law
#
#   excess=FILE                 from `simlens excess`: what undetectable haloes add, which a limit needs
#   pseudo_mass_function=FILE   the paper's description of that excess instead
#   score_model=FILE            use each lens's score, and not only its verdict
#   f_sub=null                  a number fixes the share of the mass in subhaloes, and null marginalises it
#   mass_function=power_law     infer the subhaloes' mass fraction and slope instead, from `simlens imaging`
defaults: [base, _self_]

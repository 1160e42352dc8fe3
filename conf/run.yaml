# The whole chain, from mock lenses to a posterior on the half-mode mass, with report.html.
#
#   simlens run                           8 lenses, in about 7 minutes on two cores
#   simlens run preset=full               100 lenses and every half-mode mass, in hours
#   simlens run lenses=20 log_m_hm=null   a survey in cold dark matter
#
#   lenses=N     how many                     log_m_hm=9   the survey's truth
#   calls=400    detector calls per map       f_sub=0.01   the mass fraction in subhaloes
#   trials=3000  population trials            model=m2     by default, to suit the lenses
defaults: [base, preset: quick, _self_]

# The whole chain, from lenses to a posterior on the half-mode mass, with report.html.
#
#   simlens run                           8 mock lenses, in a few minutes on two cores
#   simlens run input=lenses.csv          your own cutouts: name, file, z_lens and z_source
#   simlens run preset=full               100 mock lenses and every half-mode mass
#   simlens run lenses=20 log_m_hm=null   a survey in cold dark matter
#
#   lenses=N     how many                     log_m_hm=9   a mock survey's truth
#   calls=600    most calls for a map         f_sub=0.01   the mass fraction in subhaloes
#   trials=2000  population trials            model=m2     or m1, m3, a file, or imaging for a table
defaults: [base, preset: quick, _self_]

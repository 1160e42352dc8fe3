# The whole chain, from lenses to a posterior on the half-mode mass, with report.html.
#
#   simlens run                           8 mock lenses, in a few minutes on two cores
#   simlens run input=lenses.csv          your own cutouts: name, file, z_lens and z_source
#   simlens run preset=full               100 mock lenses and every half-mode mass
#   simlens run lenses=20 log_m_hm=null   a survey in cold dark matter
#
#   lenses=8              how many mock lenses, or how many of the input's
#   input=FILE            a catalogue of mocks, or a table of real cutouts
#   dark_matter=standard  with field haloes; or paper, for O'Riordan's subhaloes alone; or sidm
#   log_m_hm=9            the true half-mode mass of mocks, as log10 of solar masses; null is cold dark matter
#   f_sub=0.01            the share of a lens's mass that is in subhaloes
#   calls=600             the most images that the detector judges for one map
#   trials=2000           how many subhalo populations the detector is shown
#   model=m1|m2|m3|FILE   the detector, by default the one that suits the lenses; or imaging, for a table
defaults: [base, preset: quick, dark_matter: null, _self_]

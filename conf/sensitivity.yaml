# Maps of the lightest detectable subhalo about each lens.
#
#   simlens sensitivity lenses=8
#   simlens sensitivity input=catalogue.h5 lenses=20 haloes.concentration_factor=3
#   simlens sensitivity input=lenses.csv model=imaging
#
#   lenses=8                      how many mock lenses, or how many of the input's
#   input=FILE                    a catalogue of mocks, or a table of real cutouts
#   dark_matter=standard          with field haloes; or paper, for O'Riordan's subhaloes alone; or sidm
#   calls=600                     the most images that the detector judges for one map
#   model=m1|m2|m3|imaging|FILE   the detector; by default the one that suits the lenses
#   false_positive_rate=1e-4      the share of smooth lenses that may pass the threshold
defaults: [base, dark_matter: null, _self_]

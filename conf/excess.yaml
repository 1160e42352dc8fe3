# Maps, then trials of how many more detections whole subhalo populations give than the maps expect.
#
#   simlens excess lenses=8
#   simlens excess input=catalogue.h5 lenses=20 trials=10000 'half_mode_masses=[7,8,9,10]'
#
#   lenses=8                    how many mock lenses, or how many of the input's
#   input=FILE                  a catalogue of mocks, or a table of real cutouts
#   dark_matter=standard        with field haloes; or paper, for O'Riordan's subhaloes alone; or sidm
#   calls=600                   the most images that the detector judges for one map
#   trials=2000                 how many subhalo populations the detector is shown
#   half_mode_masses=[8,9,10]   the kinds of warm dark matter to try, as log10 of solar masses
#   cutoffs=[8,9,10]            also try cold dark matter without its haloes below these masses
#   f_sub=0.01                  the share of a lens's mass that is in subhaloes
#   model=m1|m2|m3|FILE         the detector; by default the one that suits the lenses
#   preset=quick|full|paper     8 lenses; 100 lenses; or those by the paper's brute force, for GPUs
defaults: [base, preset: quick, dark_matter: null, _self_]

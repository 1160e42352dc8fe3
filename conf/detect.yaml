# Look for a subhalo in each image of a catalogue or a lens table.
#
#   simlens detect input=catalogue.h5
#   simlens detect input=lenses.csv false_positive_rate=1e-3
#
#   model=m1|m2|m3|euclid_m2   or a model file, or imaging; by default the one that suits the images
#   false_positive_rate=1e-4   the share of smooth lenses that may pass the threshold
#   conditions=real|ideal      which kind of smooth lenses set it; by default real, except for ideal mocks
#
# A lens table needs name, file, z_lens and z_source. The lens galaxy is subtracted unless lens_light says subtracted.
defaults: [base, _self_]

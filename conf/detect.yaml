# Look for a subhalo in each image of a catalogue or a lens table.
#
#   simlens detect input=catalogue.h5
#   simlens detect input=lenses.csv false_positive_rate=1e-3
#
#   model=m1|m2|m3|euclid_m2   or a file; by default the one that suits the pixels and multipoles (1% if real)
#   false_positive_rate=1e-4   sets the threshold; or sigma=5, the paper's nominal level
#   conditions=real|ideal      which calibration; by default real, except for ideal mocks
#
# A lens table needs name, file, z_lens and z_source. The lens galaxy is subtracted unless lens_light says subtracted.
defaults: [base, _self_]

# Look for a subhalo in each image of a catalogue or a lens table.
#
#   simlens detect input=catalogue.h5
#   simlens detect input=lenses.csv false_positive_rate=1e-3
#
#   model=m1                   a shipped model or a file
#   false_positive_rate=1e-4   sets the threshold; or sigma=5, the paper's nominal level
#   conditions=real|ideal      which calibration; by default real, except for ideal mocks
#
# A lens table needs name, file, z_lens, z_source, and lens_light set to subtracted.
defaults: [base, _self_]

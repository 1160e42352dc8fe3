# Model each lens of a lens table or a catalogue: its mass with errors, its galaxy's light and its source.
#
#   simlens model input=lenses.csv
#   simlens model input=lenses.csv effort=quick figures=false
#
#   effort=quick|normal|thorough   more effort tries more starts, and keeps more pixels apart
#   multipoles=0.01                the departure from an ellipse that every lens is allowed; 0 forbids any
#   figures=false                  write the table and the FITS files, and draw nothing
#   cosmology=Planck15             for the mass within the Einstein radius
#
# A lens table needs name and file. Rows that share a name are fitted together, and redshifts are optional.
defaults: [base, _self_]

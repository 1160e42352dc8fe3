# A library of source galaxies from FITS stamps or a mosaic.
#
#   simlens sources input=stamps.fits
#   simlens sources 'input=[stamps_folder,mosaic.fits]' builtin=false
#
#   builtin=true   include the built-in deep-field galaxies
#   kind=auto      or stamps, or mosaic
defaults: [base, _self_]

# Euclid VIS, wide survey, with the values of Collett (2015). The PSF has a FWHM of 0.17 arcsec.
pixel_scale: 0.1
size: 64
exposure: 1610
zero_point: 25.5
sky: 22.2
read_noise: 4.5
wavelength: 0.72
psf: {diameter: 1.2, obscuration: 0.33, wavelength: 0.72, blur: 0.12}

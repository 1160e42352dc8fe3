# HST WFC3/UVIS F606W: one orbit in four exposures. The PSF has a FWHM of 0.075 arcsec.
pixel_scale: 0.04
size: 160
exposure: 2500
zero_point: 26.08
sky: 22.5
read_noise: 6.2
wavelength: 0.59
psf: {diameter: 2.4, obscuration: 0.33, wavelength: 0.59, blur: 0.058}

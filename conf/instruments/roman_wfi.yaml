# Roman WFI F129, in six exposures of 107 s. The PSF has a FWHM of 0.107 arcsec, which the pixels undersample.
pixel_scale: 0.11
size: 60
exposure: 642
zero_point: 26.32
sky: 22.95
read_noise: 20.8
wavelength: 1.29
supersampling: 4
psf: {diameter: 2.36, obscuration: 0.32, wavelength: 1.29, blur: 0.01}

# JWST NIRCam F277W as in COSMOS-Web's mosaics. Its zero point makes 1 e-/s equal 1 MJy/sr.
# The background of 0.0057 rms is all given as read noise, and the PSF is as wide as the mosaics' own.
pixel_scale: 0.06
size: 108
exposure: 1790
zero_point: 26.581
sky: null
read_noise: 10.2
wavelength: 2.78
psf: {diameter: 6.5, obscuration: 0.2, wavelength: 2.78, blur: 0.107}

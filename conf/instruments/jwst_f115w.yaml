# JWST NIRCam F115W as in COSMOS-Web's mosaics. Its zero point makes 1 e-/s equal 1 MJy/sr.
# The background of 0.026 rms is all given as read noise, and the PSF is as wide as the mosaics' own.
pixel_scale: 0.03
size: 214
exposure: 1000
zero_point: 28.087
sky: null
read_noise: 26
wavelength: 1.15
psf: {diameter: 6.5, obscuration: 0.2, wavelength: 1.15, blur: 0.056}

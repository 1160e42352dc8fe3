# HST ACS/WFC F814W: one orbit in four exposures, as in SLACS. The background is 0.0068 e-/s rms.
pixel_scale: 0.05
size: 128
exposure: 2200
zero_point: 25.93
sky: 22.2
read_noise: 7.5
wavelength: 0.8
psf: {diameter: 2.4, obscuration: 0.33, wavelength: 0.8, blur: 0.045}

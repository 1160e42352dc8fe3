# HST WFC3/IR F160W: one orbit in four exposures, on the detector's own pixels, which undersample the PSF.
pixel_scale: 0.13
size: 50
exposure: 2500
zero_point: 25.96
sky: 22.3
read_noise: 24
wavelength: 1.54
supersampling: 5
psf: {diameter: 2.4, obscuration: 0.33, wavelength: 1.54, blur: 0.055}

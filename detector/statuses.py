"""What each status means, and what a user can do about it."""

_RETRAIN = "Use model=imaging, or make a model for these images with `simlens train`."
_START = "Look at its figure. Mask any foreign light, or give einstein_radius, image_pixels or the lens's pixel."
_ADVICE = {
    "bad_input": "Correct that row of the table, and run again.",
    "pixel_scale_not_validated": f"The model was not trained on pixels of this size. {_RETRAIN}",
    "psf_not_validated": f"The PSF is much wider or sharper than those that the model was trained on. {_RETRAIN}",
    "size_not_validated": "This model needs images of the size that it was trained on. Cut them to that size.",
    "noise_too_correlated": "Neighbouring pixels share too much noise. Use model=imaging, which allows for it.",
    "signal_to_noise_too_low": "The arcs are too faint. Check the noise map and the mask, or use a deeper image.",
    "signal_to_noise_too_high": f"The arcs are brighter than any that the model was trained on. {_RETRAIN}",
    "off_centre": "The lens is too far from the middle of the image. Cut it out again about the lens galaxy.",
    "einstein_radius_not_validated": f"The ring is outside the sizes that the model was trained on. {_RETRAIN}",
    "ring_outside_image": "The ring leaves the image. Use a larger cutout.",
    "image_too_small": "The image is under 32 pixels a side. Use a larger cutout.",
    "light_at_centre": "The centre is as bright as the arcs. If the lens galaxy is there, set lens_light=present.",
    "not_a_lens": f"No lens model explains the light. {_START}",
    "fit_failed": f"The fit broke down. {_START}",
    "slope_at_limit": f"The fitted density slope is implausible, so the model is probably wrong. {_START}",
    "uncertain_radius": f"Lenses of quite different Einstein radii explain the light about as well. {_START}",
    "lensed_quasar": "The images are points, whose fluxes no smooth source can follow. Mask them to model their host.",
    "no_lens_galaxy": "The table says that the lens galaxy is present, and there is none. Set lens_light=subtracted.",
    "poor_fit": "The model leaves residuals that could hide a subhalo. Check the PSF and the noise map, and mask any "
    "foreign light.",
    "luminous_satellite": "A visible satellite has a mass, which the network would take for a dark subhalo. Use "
    "model=imaging, which models it.",
}


def advice(status: str) -> str:
    """A sentence or two on a status, or nothing for one that is not ours."""
    return _ADVICE.get(status.partition(":")[0], "")

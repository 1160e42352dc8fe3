"""From a raw cutout to one that is fit to model."""

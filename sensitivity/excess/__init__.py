"""Population trials, and the excess of their detections over what the maps expect."""

from sensitivity.excess.measurement import Excess

__all__ = ["Excess"]

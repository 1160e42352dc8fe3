"""Sensitivity maps: the lightest subhalo that could be detected at each place about a lens."""

from sensitivity.maps.file import read_maps
from sensitivity.maps.map import Exposure, SensitivityMap, plot_maps, reach

__all__ = ["Exposure", "SensitivityMap", "plot_maps", "reach", "read_maps"]

"""The ResNet-50 subhalo detector and its training."""

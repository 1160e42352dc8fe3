"""Is there a subhalo in this image?"""

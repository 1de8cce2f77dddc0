"""Mamba-2's scan for Hopper, in Pallas Mosaic GPU: `scan`, and the `obstacle` to calling it."""

import lazy_loader

# Pallas is slow to import.
__getattr__ = lazy_loader.attach(
    __name__, submod_attrs={"passes": ["scan"], "tiles": ["Tiles", "obstacle"]}
)[0]

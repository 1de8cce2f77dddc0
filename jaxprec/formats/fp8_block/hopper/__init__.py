"""The kernels for Hopper, in Pallas Mosaic GPU."""

import lazy_loader

# Pallas is slow to import.
__getattr__ = lazy_loader.attach(__name__, submodules=["gemms", "quantizer"])[0]

"""From files to training batches."""

import lazy_loader

# The datasets load grain, and with it JAX, which neither a reader nor a worker of `prepare` needs.
__getattr__, _, __all__ = lazy_loader.attach_stub(__name__, __file__)
__all__.remove("AtomsData")  # It is as public, but `import *` and `help` must need no extra.
__dir__ = __all__.copy

"""Mixed-precision training for JAX and Flax that you can check."""

from pathlib import Path

import lazy_loader

__version__ = "0.1.0"

# In a clone, `models/` and `configs/` stand beside this folder. An installation has them inside.
if not Path(__file__).with_name("models").is_dir():
    __path__.append(str(Path(__file__).parents[1]))

# The names in `__init__.pyi` are imported on first use, so that `jaxprec --help` and the readers do
# not wait for JAX.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

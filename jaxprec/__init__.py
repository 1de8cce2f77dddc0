"""Mixed-precision training for JAX and Flax that you can check."""

import importlib
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jaxprec import fp8, fp8_block, linen, mxfp8, nn, optim
    from jaxprec.convert import apply_policy
    from jaxprec.errors import JaxprecError
    from jaxprec.ops.experts import grouped_dot
    from jaxprec.ops.kernels import use_kernels
    from jaxprec.ops.loss import cross_entropy
    from jaxprec.ops.rope import Llama3Scaling, RopeTable, YarnScaling, apply_rope, rope_table
    from jaxprec.ops.scatter import gather, segment_mean, segment_sum
    from jaxprec.policy import Policy

__version__ = "0.1.0"

# In a clone, `models/` and `configs/` stand beside this folder. An installation has them inside.
if not Path(__file__).with_name("models").is_dir():
    __path__.append(str(Path(__file__).parents[1]))

__all__ = [
    "JaxprecError",
    "Llama3Scaling",
    "Policy",
    "RopeTable",
    "YarnScaling",
    "apply_policy",
    "apply_rope",
    "cross_entropy",
    "fp8",
    "fp8_block",
    "gather",
    "grouped_dot",
    "linen",
    "mxfp8",
    "nn",
    "optim",
    "rope_table",
    "segment_mean",
    "segment_sum",
    "use_kernels",
]

# Each is imported on first use, so that `jaxprec --help` and the readers do not wait for JAX.
_PACKAGES = ("fp8", "fp8_block", "linen", "mxfp8", "nn", "optim")
_HOMES = {
    "JaxprecError": "errors",
    "Policy": "policy",
    "apply_policy": "convert",
    "cross_entropy": "ops.loss",
    "grouped_dot": "ops.experts",
    "use_kernels": "ops.kernels",
    **dict.fromkeys(["gather", "segment_mean", "segment_sum"], "ops.scatter"),
    **dict.fromkeys(
        ["Llama3Scaling", "RopeTable", "YarnScaling", "apply_rope", "rope_table"], "ops.rope"
    ),
}


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


# Hidden from type checkers, which would otherwise accept any misspelt name.
if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name in _PACKAGES:
            return importlib.import_module(f"{__name__}.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        globals()[name] = getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
        return globals()[name]

"""Model architectures, and their Hugging Face checkpoints."""

import importlib
from typing import Any

from jaxprec.models.deepseek_v3 import DeepseekV3, DeepseekV3Config
from jaxprec.models.esm2 import Esm2, Esm2Config
from jaxprec.models.hf import ARCHITECTURES as _ARCHITECTURES
from jaxprec.models.hf.load import from_pretrained, load_tokenizer
from jaxprec.models.hf.save import save_pretrained
from jaxprec.models.llama import Llama, LlamaConfig
from jaxprec.models.nemotron_h import NemotronH, NemotronHConfig

_BUILT_IN: dict[str, type | str] = {
    **{architecture.name: architecture.model for architecture in _ARCHITECTURES},
    "tpconv": "jaxprec.models.tpconv:Potential",
}
"""What a recipe's `model.name` can say without giving an import path."""

__all__ = [
    "DeepseekV3",
    "DeepseekV3Config",
    "Esm2",
    "Esm2Config",
    "Llama",
    "LlamaConfig",
    "NemotronH",
    "NemotronHConfig",
    "from_pretrained",
    "load_tokenizer",
    "save_pretrained",
]


def __getattr__(name: str) -> Any:
    # `tpconv` needs an extra, so it is imported when it is first used.
    if name != "tpconv":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module("jaxprec.models.tpconv")

"""Model architectures."""

from jaxprec.models.llama import Llama, LlamaConfig

_BUILT_IN = {"llama": Llama}
"""What a recipe's `model.name` can say without giving an import path."""

__all__ = ["Llama", "LlamaConfig"]

"""Model architectures, and their Hugging Face checkpoints."""

from jaxprec.models.esm2 import Esm2, Esm2Config
from jaxprec.models.hf.load import from_pretrained
from jaxprec.models.hf.save import save_pretrained
from jaxprec.models.llama import Llama, LlamaConfig

_BUILT_IN = {"llama": Llama}
"""What a recipe's `model.name` can say without giving an import path."""

__all__ = ["Esm2", "Esm2Config", "Llama", "LlamaConfig", "from_pretrained", "save_pretrained"]

"""Hugging Face checkpoints, read and written without PyTorch. Each architecture has a file."""

from jaxprec.models.hf.architecture import Architecture
from jaxprec.models.hf.esm2 import Esm2Checkpoint
from jaxprec.models.hf.llama import LlamaCheckpoint

ARCHITECTURES: dict[str, Architecture] = {
    architecture.model_type: architecture for architecture in (LlamaCheckpoint(), Esm2Checkpoint())
}

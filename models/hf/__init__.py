"""Hugging Face checkpoints, read and written without PyTorch. Each architecture has a file."""

from jaxprec.models.hf.architecture import Architecture
from jaxprec.models.hf.deepseek_v3 import DeepseekV3Checkpoint
from jaxprec.models.hf.esm2 import Esm2Checkpoint
from jaxprec.models.hf.llama import LlamaCheckpoint
from jaxprec.models.hf.nemotron_h import NemotronHCheckpoint

ARCHITECTURES: tuple[Architecture, ...] = (
    LlamaCheckpoint(),
    Esm2Checkpoint(),
    DeepseekV3Checkpoint(),
    NemotronHCheckpoint(),
)

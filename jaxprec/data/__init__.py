"""Files of sequences or of structures to training batches."""

import importlib
from typing import TYPE_CHECKING, Any

from jaxprec.data.atoms.options import AtomsOptions
from jaxprec.data.readers.documents import Record, read_fasta
from jaxprec.data.sequences.options import SequenceOptions

if TYPE_CHECKING:
    from jaxprec.data.atoms.dataset import AtomsData as AtomsData
    from jaxprec.data.sequences.dataset import SequenceData

# Without `AtomsData`, which is as public, so that `import *` needs no extra.
__all__ = ["AtomsOptions", "Record", "SequenceData", "SequenceOptions", "read_fasta"]

# These load grain, and with it JAX, which neither a reader nor a worker of `prepare` needs.
_HOMES = {"AtomsData": "atoms.dataset", "SequenceData": "sequences.dataset"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)

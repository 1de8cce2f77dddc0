"""Files of sequences or of structures to training batches."""

from typing import TYPE_CHECKING, Any

from jaxprec.data.atoms_options import AtomsOptions
from jaxprec.data.fasta import Record, read_fasta
from jaxprec.data.sequences import SequenceData, SequenceOptions

if TYPE_CHECKING:
    from jaxprec.data.atoms import AtomsData as AtomsData

# Without `AtomsData`, which is as public, so that `import *` needs no extra.
__all__ = ["AtomsOptions", "Record", "SequenceData", "SequenceOptions", "read_fasta"]


def __getattr__(name: str) -> Any:
    if name != "AtomsData":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from jaxprec.data.atoms import AtomsData

    return AtomsData

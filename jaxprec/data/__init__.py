"""Sequence files to training batches."""

from jaxprec.data.fasta import Record, read_fasta
from jaxprec.data.sequences import SequenceData, SequenceOptions

__all__ = ["Record", "SequenceData", "SequenceOptions", "read_fasta"]

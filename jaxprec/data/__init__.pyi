from .atoms.dataset import AtomsData as AtomsData
from .atoms.options import AtomsOptions as AtomsOptions
from .dataset import Dataset as Dataset
from .readers.documents import Record as Record
from .readers.documents import read_fasta as read_fasta
from .sequences.dataset import SequenceData as SequenceData
from .sequences.options import SequenceOptions as SequenceOptions

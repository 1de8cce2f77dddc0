"""What every reader yields."""

import dataclasses
import functools
from collections.abc import Iterable

import numpy as np

CONTEXT = 1 << 10
"""How many bytes a tokenizer is shown on either side of a cut in a long document."""


@dataclasses.dataclass
class Texts:
    """Neighbouring documents, in UTF-8 or as the bytes of their ids.

    Attributes:
      continues: Whether the first text is more of the document before.
      headers: Those of the FASTA or FASTQ records that open here.
      before: The end of what another process reads of the first text's document.
    """

    texts: list[bytes]
    continues: bool = False
    headers: Iterable[bytes] = ()
    before: bytes = b""

    @functools.cached_property
    def joined(self) -> bytes:
        return b"".join(self.texts)

    @functools.cached_property
    def lengths(self) -> np.ndarray:
        """A reader that knows them may set them."""
        return np.fromiter(map(len, self.texts), np.int64, len(self.texts))

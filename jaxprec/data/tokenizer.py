"""The byte tokenizer of OpenGenome2."""

import numpy as np


class ByteTokenizer:
    """Each UTF-8 byte is its own id. The first four ids are special, so those bytes are unknown."""

    name = "bytes"
    vocab_size = 256
    eos_id, pad_id, bos_id, unk_id = range(4)

    _IDS = bytes([3] * 4 + list(range(4, 256)))

    def encode(self, text: str) -> np.ndarray:
        # JSON can spell half a surrogate pair, which has no UTF-8 form.
        return np.frombuffer(text.encode(errors="replace").translate(self._IDS), np.uint8)

"""MXFP8 from its definition, in FP64 with NumPy's own casts, and Transformer Engine's outputs."""

import ml_dtypes
import numpy as np

from support import BF16, GOLDEN, f64

TE = dict(np.load(GOLDEN / "te_mxfp8.npz"))
CASES = ["normal", "wide", "zeros", "boundary", "tiny", "huge"]
DENSE = {name: TE[f"dense/{name}"].view(BF16) for name in ("x", "w", "dy", "y", "dx", "dw")}


def quantize(x, axis):
    """The E4M3 elements, the scale bytes, and the values that they stand for."""
    x = np.moveaxis(f64(x), axis, -1)
    elements, scales, values = [], [], []
    for start in range(0, x.shape[-1], 32):
        block = x[..., start : start + 32]
        amax = np.abs(block).max(-1, keepdims=True)
        exponent = np.clip(np.ceil(np.log2(np.maximum(amax, 1e-300) / 448)), -127, 127)
        elements.append((block / 2**exponent).astype(ml_dtypes.float8_e4m3fn))
        scales.append((exponent + 127).astype(np.uint8))
        values.append(f64(elements[-1]) * 2**exponent)
    return [np.moveaxis(np.concatenate(part, -1), -1, axis) for part in (elements, scales, values)]


def dense(x, w, dy):
    """y, dx and dw."""

    def rounded(matrix, axis):
        return quantize(np.asarray(matrix).astype(BF16), axis)[2]

    return (
        rounded(x, 1) @ rounded(w, 0),
        rounded(dy, 1) @ rounded(w, 1).T,
        rounded(x, 0).T @ rounded(dy, 0),
    )

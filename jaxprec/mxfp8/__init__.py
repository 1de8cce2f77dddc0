"""The MXFP8 format and its matmul."""

from jaxprec.mxfp8.dot import dot_general
from jaxprec.mxfp8.format import Quantized, quantize
from jaxprec.mxfp8.selection import use_backend

__all__ = ["Quantized", "dot_general", "quantize", "use_backend"]

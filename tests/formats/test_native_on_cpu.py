"""The GPU back ends whose operations a CPU can also run. Users are never offered that."""

import functools

import pytest
from flax import nnx

from jaxprec.formats import FORMATS
from jaxprec.models.mlp import SwiGLU
from jaxprec.nn.fused_mlp import fused_mlp
from support import BF16, F32, MATRIX_PRODUCT, normal, relative_error, with_gradients
from support.formats import dense


@pytest.mark.parametrize("name", ["fp8", "fp8-block"])
def test_xlas_products_are_the_formats(name, xla_on_cpu, monkeypatch):
    format = FORMATS[name]
    if name == "fp8":
        monkeypatch.setattr(type(format.backends["xla"]), "obstacle", lambda self, device: None)
        # Only a GPU knows the algorithm's name. The products are exact under any.
        monkeypatch.setattr("jaxprec.formats.fp8.xla._ALGORITHM", None)
    x, w, dy = (normal(n, s, F32) ** 7 for n, s in enumerate([(130, 140), (140, 260), (130, 260)]))
    product = functools.partial(format.dot_general, dimension_numbers=MATRIX_PRODUCT)
    with format.use_backend("xla"):
        results = with_gradients(product, x, w, cotangent=dy)
    for result, expected in zip(results, dense(format, x, w, dy), strict=True):
        assert relative_error(result, expected) < 1e-6


@pytest.mark.slow
def test_an_fp8_mlp_that_is_taken_whole_is_the_same_function(monkeypatch):
    format = FORMATS["fp8"]
    monkeypatch.setattr(type(format.backends["xla"]), "obstacle", lambda self, device: None)
    monkeypatch.setattr("jaxprec.formats.fp8.xla._ALGORITHM", None)
    mlp = SwiGLU(32, 48, std=0.3, out_std=0.3, rngs=nnx.Rngs(0))
    for layer in (mlp.gate_up, mlp.down):
        layer.dtype, layer.matmul = BF16, "fp8"
    graphdef, state = nnx.split(mlp)
    x, dy = (normal(seed, (64, 32), BF16) for seed in (0, 1))

    def results(backend):
        with format.use_backend(backend):
            assert (fused_mlp(*mlp.mlp_parts(), x) is None) == (backend == "portable")
            return with_gradients(lambda s, x: nnx.merge(graphdef, s)(x), state, x, cotangent=dy)

    # FP8 itself is 5 to 10% off.
    for ours, expected in zip(results("xla"), results("portable"), strict=True):
        assert relative_error(ours, expected) < 0.02

import jax
import pytest

from jaxprec.formats.mxfp8 import te as te_backend
from jaxprec.hardware import te
from support import require


@pytest.fixture(autouse=True)
def _transformer_engine(request):
    require(request, "transformer_engine", "te")
    te.load()
    # Transformer Engine's own code relies on JAX's default promotion.
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


@pytest.fixture
def te_on_cpu(monkeypatch, xla_on_cpu):
    """Transformer Engine's plain-JAX twins of its kernels, which users are never offered."""
    monkeypatch.setenv("NVTE_JAX_CUSTOM_CALLS", "false")
    monkeypatch.setattr(te_backend.TransformerEngine, "obstacle", lambda self, device: None)
    yield
    jax.clear_caches()

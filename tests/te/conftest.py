import importlib

import jax
import pytest
from jax.experimental import topologies

from jaxprec.mxfp8 import te as te_backend
from support import require

GB200 = """
platform_name: "CUDA"
device_description_str: "NVIDIA GB200"
gpu_device_info {
  cuda_compute_capability { major: 10 minor: 0 feature_extension: ACCELERATED_FEATURES }
  core_count: 152 fpus_per_core: 128 clock_rate_ghz: 2.062
  device_memory_size: 197897617408 memory_bandwidth: 7928064000000 l2_cache_size: 135528448
  threads_per_block_limit: 1024 threads_per_warp: 32 threads_per_core_limit: 2048
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472
  registers_per_core_limit: 65536 registers_per_block_limit: 65536
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
}
"""


@pytest.fixture(autouse=True)
def _transformer_engine(request):
    require(request, "transformer_engine", "te")
    te_backend.load()
    # Transformer Engine's own code relies on JAX's default promotion.
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


@pytest.fixture
def te_on_cpu(monkeypatch):
    """Transformer Engine's plain-JAX twins of its kernels, which users are never offered."""
    monkeypatch.setenv("NVTE_JAX_CUSTOM_CALLS", "false")
    monkeypatch.setattr(te_backend.TransformerEngine, "obstacle", lambda self, device: None)
    yield
    jax.clear_caches()


@pytest.fixture
def rack(monkeypatch):
    """72 compile-only GB200s, and an answer to the one question that the GEMM asks the driver."""
    for name in ("transformer_engine_jax", "transformer_engine.jax.cpp_extensions.gemm"):
        module = importlib.import_module(name)
        monkeypatch.setattr(module, "get_device_compute_capability", lambda device: 100)
    return topologies.get_topology_desc(
        "gb200", "cuda", target_config=GB200, topology="1x18x4"
    ).devices

import gc
import os
import sys

import jax
import pytest

from jaxprec.formats import FORMATS
from jaxprec.formats.mxfp8 import fused
from jaxprec.formats.mxfp8.xla import Xla

# Every cast and every broadcast must be deliberate.
jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_numpy_rank_promotion", "raise")


def pytest_addoption(parser):
    parser.addoption(
        "--require", action="append", default=[], metavar="EXTRA", help="fail, not skip, without it"
    )
    parser.addoption("--slow", action="store_true", help="also the tests marked slow, as in CI")
    parser.addoption("--exhaustive", action="store_true", help="also the slow and the exhaustive")


def pytest_configure(config):
    # With LLVM's tools on the PATH, a compilation can spend minutes on stack traces that it drops.
    os.environ["LLVM_DISABLE_SYMBOLIZATION"] = "1"
    # Before JAX starts: CPU only, with enough devices for the meshes.
    if config.option.markexpr != "gpu":
        os.environ["JAX_PLATFORMS"] = "cpu"
        jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_num_cpu_devices", 8)


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--exhaustive"):
        unwanted = ["exhaustive"] if config.getoption("--slow") else ["exhaustive", "slow"]
        left_out = [item for item in items if any(map(item.get_closest_marker, unwanted))]
        config.hook.pytest_deselected(items=left_out)
        items[:] = [item for item in items if item not in left_out]
    # The longest files go first, so that no worker is left waiting for another at the end.
    for marker in ("whole_steps", "te"):
        files = {item.path for item in items if item.get_closest_marker(marker)}
        items.sort(key=lambda item, files=files: item.path not in files)
    # Tracing makes many objects, and each collection would walk every library's too.
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.fixture(autouse=True, scope="session")
def _private_environment(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        # Many tests compile the same step, some of them in a process of their own.
        programs = str(tmp_path_factory.mktemp("programs"))
        patch.setenv("JAX_COMPILATION_CACHE_DIR", programs)
        jax.config.update("jax_compilation_cache_dir", programs)
        for format in FORMATS.values():
            patch.delenv(format.environment_variable, raising=False)
        yield


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    """Commands write into the working directory, and recipes add to `sys.path`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.fixture
def xla_on_cpu(monkeypatch):
    """The `xla` back end, with its GPU kernel interpreted. Users are never offered that."""
    launch = fused._Launch
    monkeypatch.setattr(fused, "_Launch", lambda job, interpret: launch(job, interpret=True))
    monkeypatch.setattr(Xla, "obstacle", lambda self, device: None)
    yield
    jax.clear_caches()


@pytest.fixture(autouse=True, scope="module")
def _compilation(request):
    # Most tests are all compilation, and leaving out LLVM's optimizations halves it.
    quick = request.node.get_closest_marker("optimized") is None
    jax.config.update("jax_disable_most_optimizations", quick)
    yield
    jax.clear_caches()

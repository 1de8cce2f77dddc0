"""What the exchange by NCCL EP asks of a machine."""

import os
import types

import pytest

import jaxprec as jp
from jaxprec.hardware import nccl_ep, te
from support import require

HOPPER = types.SimpleNamespace(platform="gpu", device_kind="Some GPU", compute_capability="9.0")


@pytest.fixture(autouse=True)
def _a_sound_machine(monkeypatch):
    own = ("NCCL_", "NVCC", "CUDA_")
    variables = {name: x for name, x in os.environ.items() if not name.startswith(own)}
    monkeypatch.setattr(os, "environ", variables)
    monkeypatch.setattr(te, "missing", lambda: None)
    monkeypatch.setattr(nccl_ep, "nccl_version", lambda: (2, 32, 3))


def choose(device=HOPPER):
    with jp.use_kernels(exchange="nccl", attention="tiled", device=device):
        return dict(os.environ)


@pytest.mark.parametrize(("version", "found"), [((2, 30, 4), "loaded 2.30.4"), (None, "none can")])
def test_an_old_nccl_is_refused(monkeypatch, version, found):
    monkeypatch.setattr(nccl_ep, "nccl_version", lambda: version)
    with pytest.raises(ValueError, match=f"NCCL 2.32.3 or later.*{found}.*`te` extra"):
        choose()


def test_a_missing_compiler_is_refused_but_not_where_nothing_runs(monkeypatch, tmp_path):
    monkeypatch.setattr(nccl_ep, "_in_wheels", lambda path: None)
    os.environ["PATH"] = str(tmp_path)
    with pytest.raises(ValueError, match=r"no program nvcc.*NCCL_EP_JIT_NVCC"):
        choose()
    client = types.SimpleNamespace(runtime_type="compile_only_runtime")
    choose(types.SimpleNamespace(**vars(HOPPER), client=client))


def test_the_users_own_compiler_is_tried_and_its_error_shown(tmp_path):
    (nvcc := tmp_path / "nvcc").write_text("#!/bin/sh\necho 'g++: not found' >&2\nexit 1\n")
    nvcc.chmod(0o700)
    os.environ["NVCC"] = str(nvcc)
    with pytest.raises(ValueError, match=r"fails here \(g\+\+: not found\)"):
        choose()


@pytest.mark.te
def test_the_extra_has_what_the_kernels_need_and_nccl_ep_is_told(request, monkeypatch, tmp_path):
    require(request, "transformer_engine", "te")
    os.environ["NCCL_HOME"] = str(tmp_path)
    with pytest.raises(ValueError, match=r"nccl_device\.h"):
        choose()
    del os.environ["NCCL_HOME"]
    before, told = dict(os.environ), choose()
    assert os.environ == before
    assert told["NCCL_EP_JIT_NVCC"].endswith("nvidia/cu13/bin/nvcc")
    assert os.path.exists(f"{told['NCCL_EP_JIT_CUDA_INCLUDE_DIR']}/cuda_bf16.h")
    assert os.path.exists(f"{told['NCCL_EP_JIT_BUILD_INCLUDE_DIR']}/nccl_device.h")
    monkeypatch.undo()
    te.load()
    assert nccl_ep.nccl_version() >= nccl_ep.OLDEST_NCCL

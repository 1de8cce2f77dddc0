"""Choosing kernels. The GPU's own are in tests/te and tests/gpu."""

import contextlib
import functools
import importlib.util
import os
import types

import jax
import numpy as np
import pytest

import jaxprec as jp
from jaxprec.hardware import te
from jaxprec.ops import cudnn_attention, fused_attention, kernels
from jaxprec.programs.compiler import graph_options
from support import BF16, normal, relative_error, with_gradients

HOPPER = types.SimpleNamespace(platform="gpu", device_kind="Some GPU", compute_capability="9.0")
SEGMENTS = np.repeat([[1, 2, 1, 0]], [5, 9, 6, 4], axis=1)


@pytest.fixture
def without_the_extra(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)


@pytest.mark.parametrize("causal", [True, False])
def test_cudnn_is_asked_for_attention_within_documents(causal, without_the_extra, monkeypatch):
    asked, real = [], jax.nn.dot_product_attention

    def on_cpu(*args, implementation, **options):
        asked.append(implementation)
        return real(*(x.astype(np.float32) for x in args), **options).astype(BF16)

    monkeypatch.setattr(jax.nn, "dot_product_attention", on_cpu)
    core = functools.partial(jp.nn.AttentionCore(causal=causal, scale=0.3), segment_ids=SEGMENTS)
    shapes = [(1, 24, 4, 16), (1, 24, 2, 16), (1, 24, 2, 8), (1, 24, 4, 8)]
    *qkv, dy = (normal(seed, shape, BF16) for seed, shape in enumerate(shapes))
    expected = with_gradients(core, *qkv, cotangent=dy)
    with jp.use_kernels(device=HOPPER), jax.numpy_rank_promotion("allow"):
        assert relative_error(with_gradients(core, *qkv, cotangent=dy), expected) < 0.01
    assert asked == ["cudnn"]


def test_a_call_that_no_fused_kernel_fits_says_so_or_fails_if_forced(without_the_extra, capsys):
    x = normal(0, (1, 24, 2, 8))
    kernels.announce.cache_clear()
    with jp.use_kernels(device=HOPPER):
        jp.nn.AttentionCore()(x, x, x)
    assert "attention is tiled (not cudnn: it takes 16-bit floats" in capsys.readouterr().err
    with (
        jp.use_kernels(attention="cudnn", device=HOPPER),
        pytest.raises(ValueError, match="16-bit"),
    ):
        jp.nn.AttentionCore()(x, x, x)


def kernel_for(monkeypatch, capability, query, value, attention="auto"):
    """The fused kernel that is handed such heads, or "tiled"."""
    used = ["tiled"]

    def noted(name):
        return lambda q, k, v, *_, **__: used.append(name) or v

    monkeypatch.setattr(fused_attention, "_with_te", noted("te"))
    monkeypatch.setattr(cudnn_attention, "masked", noted("cudnn"))
    q, v = (jax.ShapeDtypeStruct((1, 24, 2, width), BF16) for width in (query, value))
    gpu = types.SimpleNamespace(**vars(HOPPER) | {"compute_capability": capability})
    with jp.use_kernels(attention=attention, device=gpu):
        jax.eval_shape(jp.nn.AttentionCore(), q, q, v)
    return used[-1]


@pytest.mark.parametrize(
    ("capability", "query", "value", "accepted_by"),
    [
        ("8.0", 128, 128, "te cudnn"),
        ("8.0", 192, 128, ""),
        ("8.9", 256, 256, ""),
        ("8.9", 64, 136, ""),
        ("9.0", 192, 128, "te cudnn"),
        ("9.0", 256, 256, "te cudnn"),
        ("9.0", 264, 128, ""),
        ("9.0", 64, 20, ""),
        ("10.0", 128, 64, "te cudnn"),
        ("10.0", 192, 128, "te"),
        ("10.3", 192, 192, ""),
        ("10.3", 160, 128, ""),
        ("12.0", 192, 128, ""),
    ],
)
@pytest.mark.parametrize("kernel", ["te", "cudnn"])
def test_a_card_gets_only_heads_that_it_accepts(
    monkeypatch, kernel, capability, query, value, accepted_by
):
    monkeypatch.setattr(te, "missing", lambda: None if kernel == "te" else "it is absent")
    monkeypatch.setattr(fused_attention, "_te_obstacle", lambda *_: None)
    chosen = kernel_for(monkeypatch, capability, query, value)
    assert chosen == (kernel if kernel in accepted_by.split() else "tiled")
    if chosen == "tiled":
        with pytest.raises(ValueError, match=f'not {query} and {value}. Choose "auto"'):
            kernel_for(monkeypatch, capability, query, value, kernel)


def test_what_transformer_engine_declines_goes_to_cudnn_if_that_accepts_it(monkeypatch):
    monkeypatch.setattr(te, "missing", lambda: None)
    monkeypatch.setattr(fused_attention, "_te_obstacle", lambda *_: "it has no kernel")
    assert kernel_for(monkeypatch, "8.0", 64, 64) == "cudnn"
    assert kernel_for(monkeypatch, "10.0", 192, 128) == "tiled"


@pytest.mark.parametrize("options", [{"attention": "te"}, {"norm": "cudnn"}])
def test_a_forced_kernel_names_the_missing_extra(options, without_the_extra):
    with pytest.raises(ValueError, match="`te` extra"), jp.use_kernels(**options, device=HOPPER):
        pass


def test_cuda_graphs_become_compiler_options():
    flag = "xla_gpu_enable_command_buffer"
    assert graph_options(["fusion", "custom_call"], HOPPER) == {flag: "FUSION,CUSTOM_CALL"}
    assert (graph_options([], HOPPER), graph_options(None, HOPPER)) == ({flag: ""}, {})
    with pytest.raises(ValueError, match="Add fusion"):
        graph_options(["while"], HOPPER)


def test_the_cudnn_norm_sets_its_variables_only_while_it_is_chosen(monkeypatch):
    monkeypatch.setattr(te, "missing", lambda: None)
    monkeypatch.setenv("NVTE_NORM_FWD_USE_CUDNN", "0")
    monkeypatch.delenv("NVTE_NORM_BWD_USE_CUDNN", raising=False)
    before = dict(os.environ)
    with contextlib.suppress(InterruptedError), jp.use_kernels(norm="cudnn", device=HOPPER):
        assert os.environ["NVTE_NORM_FWD_USE_CUDNN"] == os.environ["NVTE_NORM_BWD_USE_CUDNN"] == "1"
        raise InterruptedError
    assert os.environ == before

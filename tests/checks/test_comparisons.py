"""Each comparison passes a sound kernel, and fails a wrong one."""

import dataclasses
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxprec.checks import matmul
from jaxprec.checks.attention import attention_check
from jaxprec.checks.compare import relative_error
from jaxprec.checks.exchange import exchange_check
from jaxprec.checks.harness import Harness
from jaxprec.checks.norm import norm_check
from jaxprec.checks.outcome import Failed
from jaxprec.formats import FORMATS
from jaxprec.ops import fused_norm, kernels
from jaxprec.ops.norm import normalize
from jaxprec.parallel.exchange import Schedule
from jaxprec.programs.kernel_calls import AttentionCall, ExchangeCall, NormCall
from jaxprec.train import make_mesh
from support import BF16, F32, faults

TENSOR, BLOCKS = FORMATS["fp8"], FORMATS["fp8-block"]


def verdict(check):
    outcome, error = check.run()
    if error:
        raise error
    return f"{outcome.status}: {outcome.detail}"


def hoppers_product(a, b):
    """32 products at a time, each cut off 13 bits below the largest of them and the sum so far."""
    total = np.zeros((len(a), b.shape[1]), np.float32)
    for start in range(0, len(b), 32):
        products = a.T[start : start + 32, :, None] * b[start : start + 32, None]
        terms = np.concatenate([total[None], products])
        step = np.ldexp(np.float32(1), np.frexp(np.abs(terms).max(0))[1] - 14)
        total = np.trunc(terms / step).sum(0) * step
        step = np.ldexp(np.float32(1), np.frexp(total)[1] - 14)
        total = np.trunc(total / step) * step
    return total


@pytest.mark.filterwarnings("ignore:invalid value")
def test_a_gemm_that_adds_in_14_bits_as_hopper_does_passes(harness, monkeypatch):
    def gemm(self, a, b, contract, dtype):
        left, right = jnp.moveaxis(a.data, contract[0], 1), jnp.moveaxis(b.data, contract[1], 0)
        shape = jax.ShapeDtypeStruct((len(left), right.shape[1]), F32)
        product = jax.pure_callback(
            lambda *xs: hoppers_product(*map(np.asarray, xs)),
            shape,
            left.astype(F32),
            right.astype(F32),
        )
        return (product * a.scale * b.scale).astype(dtype)

    backend = faults.plant_backend(monkeypatch, TENSOR, gemm=gemm)
    found = verdict(matmul.dense_check(harness, TENSOR, backend))
    assert found.startswith("passed")
    assert float(found.split()[2]) < matmul.TOLERANCE / 2


def test_one_wrong_row_or_column_or_a_nan_is_not_averaged_away():
    right = np.random.default_rng(0).normal(size=(4096, 4096 // 8))
    for place in [np.s_[-1], np.s_[:, -1]]:
        (wrong := right.copy())[place] *= 1.1
        assert np.linalg.norm(wrong - right) / np.linalg.norm(right) < matmul.TOLERANCE
        assert relative_error(wrong, right) > matmul.TOLERANCE
    wrong[0, 0] = np.nan
    assert not relative_error(wrong, right) < np.inf


def unquantized(self, x, role, **_):
    return x, x


def with_a_neighbours_scale(self, a, b, *rest):
    if hasattr(b, "scale"):
        b = dataclasses.replace(b, scale=jnp.roll(b.scale, 1, 0))
    return BLOCKS.backends["portable"].gemm(a, b, *rest)


def saturating(self, *arguments):
    return jnp.nan_to_num(BLOCKS.backends["portable"].gemm(*arguments))


@pytest.mark.parametrize(
    ("methods", "finding"),
    [
        ({"quantize": unquantized}, "in y by .*, dx by .*, dw by"),
        pytest.param({"gemm": with_a_neighbours_scale}, "in y by", marks=pytest.mark.slow),
        pytest.param({"gemm": saturating}, "came out finite", marks=pytest.mark.slow),
    ],
)
def test_a_wrong_dense_matmul_fails(harness, monkeypatch, methods, finding):
    backend = faults.plant_backend(monkeypatch, BLOCKS, **methods)
    with pytest.raises(Failed, match=finding):
        matmul.dense_check(harness, BLOCKS, backend).test()


@pytest.mark.slow
def test_experts_that_leave_an_empty_groups_gradient_unwritten_fail(harness, monkeypatch):
    sound = matmul.experts_passes

    def passes(backend, *inputs):
        results = sound(backend, *inputs)
        return results | {"dw": results["dw"].at[2].set(results["dw"][1])}

    monkeypatch.setattr(matmul, "experts_passes", passes)
    assert "in dw by" in verdict(matmul.experts_check(harness, TENSOR, TENSOR.backends["portable"]))


@pytest.mark.slow
def test_right_numbers_from_wide_kernels_fail_on_a_gpu_unless_forced(harness, monkeypatch):
    backend = faults.plant_backend(monkeypatch, TENSOR)
    monkeypatch.setattr(Harness, "device", types.SimpleNamespace(platform="gpu"))
    check = matmul.dense_check(harness, TENSOR, backend)
    assert verdict(check).startswith("failed: XLA compiled it to a dot of")
    with TENSOR.use_backend("planted"):
        assert "WARNING: XLA compiled it to" in check.test()


def test_a_fault_in_the_public_quantizer_alone_is_found(harness, monkeypatch):
    def quantize(*arguments, sound=TENSOR.quantize):
        return dataclasses.replace(q := sound(*arguments), scale=q.scale * 16384)

    monkeypatch.setitem(vars(TENSOR), "quantize", quantize)
    check = matmul.quantizer_check(harness, TENSOR, TENSOR.backends["portable"])
    assert verdict(check).startswith("failed: 1 of 1 scales")


def test_a_fault_on_one_device_of_several_is_found(monkeypatch):
    def quantize(self, x, role, **options):
        x = jnp.where(lax.axis_index("data") == 2, x.at[5, 7].multiply(-1), x)
        return TENSOR.backends["portable"].quantize(x, role, **options)

    backend = faults.plant_backend(monkeypatch, TENSOR, quantize=quantize)
    found = verdict(matmul.quantizer_check(Harness(make_mesh(data=3)), TENSOR, backend))
    assert found.startswith("failed: 1 of 98,304 elements")


@pytest.mark.parametrize(
    ("changes", "status"),
    [
        ({}, "passed"),
        ({"mask": None}, "failed"),
        pytest.param({"scale": None}, "failed", marks=pytest.mark.slow),
    ],
)
def test_attention_must_keep_its_documents_and_its_scale(
    harness, as_hopper, monkeypatch, changes, status
):
    faults.cudnn_on_cpu(monkeypatch, lambda options: options | changes)
    call = AttentionCall("cudnn", BF16, 64, 2, (24, 16), True, 128)
    assert verdict(attention_check(harness, call)).startswith(status)


@pytest.mark.parametrize("centre", [True, False])
@pytest.mark.parametrize("is_sound", [True, False])
def test_a_norm_must_differentiate_its_statistics(harness, monkeypatch, centre, is_sound):
    def norm(x, scale, bias, **options):
        if is_sound:
            return normalize(x, scale, bias, dtype=x.dtype, **options)
        y = normalize(fixed := lax.stop_gradient(x), scale, bias, dtype=F32, **options)
        wide = fixed.astype(F32)
        squares = wide.var(1, keepdims=True) if centre else (wide**2).mean(1, keepdims=True)
        slope = scale[None] * lax.rsqrt(squares + options["epsilon"])
        return (y + (x - fixed).astype(F32) * slope).astype(x.dtype)

    monkeypatch.setattr(kernels, "obstacle", lambda *_: None)
    monkeypatch.setattr(fused_norm, "cudnn_norm", norm)
    found = verdict(norm_check(harness, NormCall(BF16, 8192, centre)))
    assert ("passed" if is_sound else "failed: it differs from xla in FP32 in dx by") in found


@pytest.mark.slow
@pytest.mark.parametrize("is_sound", [True, False])
def test_an_exchange_must_bring_back_the_rows_of_every_round(monkeypatch, is_sound):
    if not is_sound:
        monkeypatch.setattr(Schedule, "count_rounds", lambda self: jnp.int32(1))
    call = ExchangeCall("xla", ("expert",), BF16, 64, 16, 2, 8, 1.25)
    found = verdict(exchange_check(Harness(make_mesh(data=2, expert=2)), call))
    assert found.startswith("passed" if is_sound else "failed")

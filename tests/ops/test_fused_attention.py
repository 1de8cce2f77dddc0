"""Our side of the kernels that take offsets and lengths, against mocks of their contract."""

import functools
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxprec as jp
from jaxprec.hardware import te
from jaxprec.ops import cudnn_attention, fused_attention
from jaxprec.ops.assumptions import noting_assumptions
from jaxprec.ops.packing import document_opens, spans
from support import BF16, F32, equations, faults, normal, relative_error, with_gradients

HOPPER = types.SimpleNamespace(platform="gpu", device_kind="Some GPU", compute_capability="9.0")
LENGTH = 202
FEW = np.stack([np.repeat([1, 2, 0], [70, 100, 32]), np.ones(LENGTH, int)])
MANY = np.stack([np.arange(LENGTH) // 5 % 3, np.repeat([1, 2, 1, 3, 0], [3, 61, 9, 125, 4])])


def softmax_attention(q, k, v, visible, causal, scale):
    k, v = (jnp.repeat(x.astype(F32), q.shape[2] // x.shape[2], 2) for x in (k, v))
    visible &= np.tri(LENGTH, dtype=bool)[None] | (not causal)
    scores = scale * jnp.einsum("bqhd,bkhd->bhqk", q.astype(F32), k)
    weights = jax.nn.softmax(jnp.where(visible[:, None], scores, -jnp.inf))
    return jnp.einsum("bhqk,bkhd->bqhd", weights, v).astype(q.dtype)


@jax.custom_vjp
def gradient_unwritten(x, is_read):
    return x


gradient_unwritten.defvjp(
    lambda x, is_read: (x, is_read),
    lambda is_read, dx: (jnp.where(is_read[..., None, None], dx, jnp.nan), None),
)


def by_spans(q, k, v, layout, *, causal, scale):
    """What no span covers comes out NaN, as memory that a kernel has not written may."""
    position = jnp.arange(LENGTH, dtype=jnp.int32)[None, None] - layout.offsets[:, :-1, None]
    queries, keys = ((position >= 0) & (position < x[..., None]) for x in layout[1:])
    visible = (queries[..., None] & keys[:, :, None]).any(1)
    k, v = (gradient_unwritten(x, keys.any(1)) for x in (k, v))
    return softmax_attention(q, k, v, visible, causal, scale)


@pytest.fixture(params=["te", "cudnn"])
def kernel(request, monkeypatch):
    monkeypatch.setattr(te, "missing", lambda: None)
    monkeypatch.setattr(fused_attention, "_te_obstacle", lambda *_: None)
    monkeypatch.setattr(fused_attention, "_with_te", by_spans)
    monkeypatch.setattr(cudnn_attention, "packed", by_spans)
    monkeypatch.setattr(cudnn_attention, "SPANS", 4)
    monkeypatch.setattr(cudnn_attention, "takes_spans", lambda *_: True)
    faults.cudnn_on_cpu(monkeypatch)
    choice = {"attention": request.param, "max_documents": 4, "device": HOPPER}
    with jp.use_kernels(**choice), jax.numpy_rank_promotion("allow"):
        yield request.param


def operands():
    return [normal(seed, (2, LENGTH, heads, 8), BF16) for seed, heads in enumerate([2, 1, 1, 2])]


def expected(ids, causal):
    number = np.cumsum(np.diff(ids, prepend=0) != 0, 1)
    visible = jnp.asarray(number[:, :, None] == number[:, None, :])
    *qkv, dy = operands()
    plain = functools.partial(softmax_attention, visible=visible, causal=causal, scale=0.5)
    return with_gradients(plain, *qkv, cotangent=dy)


@pytest.mark.parametrize("causal", [True, False])
def test_more_documents_than_the_kernel_takes_are_kept_apart_with_no_branch(kernel, causal):
    *qkv, dy = operands()
    core = functools.partial(jp.nn.AttentionCore(causal=causal, scale=0.5), segment_ids=MANY)
    assert relative_error(with_gradients(core, *qkv, cotangent=dy), expected(MANY, causal)) < 0.01
    branches = [e for e in equations(jax.make_jaxpr(core)(*qkv)) if e.primitive.name == "cond"]
    assert all(e.params.get("branches_platforms") for e in branches)


@pytest.mark.parametrize("kernel", ["te"], indirect=True)
def test_a_step_assumes_that_the_documents_fit_and_notes_when_they_do_not(kernel):
    @jax.jit
    def optimistic(ids):
        with noting_assumptions(True) as noted:
            return jp.nn.AttentionCore(scale=0.5)(*operands()[:3], ids), noted.failed()

    out, failed = optimistic(FEW)
    assert not failed
    assert relative_error(out, expected(FEW, True)[0]) < 0.01
    assert optimistic(MANY)[1]


def test_spans_have_an_offset_for_each_length_and_cover_the_row():
    ids = jnp.array([[4, 4, 4, 4, 4], [1, 1, 2, 1, 1], [1, 2, 3, 4, 4]])
    offsets, lengths, key_lengths = spans(document_opens(ids), 3, keys=ids != 2)
    assert offsets.tolist() == [[0, -1, -1, -1], [0, 2, 3, -1], [0, 1, 2, -1]]
    assert lengths.tolist() == [[5, -1, -1], [2, 1, 2], [1, 1, 3]]
    assert key_lengths.tolist() == [[5, -1, -1], [2, 0, 2], [1, 0, 3]]


@pytest.mark.skipif(jax.__version_info__ < (0, 12, 1), reason="Older versions get the mask.")
def test_cudnn_gets_no_mask_of_tokens_by_tokens(monkeypatch):
    """With no driver, XLA cannot build cuDNN's kernels, so this stops at JAX's own checks."""
    binding = "jax._src.cudnn.fused_attention_stablehlo"
    monkeypatch.setattr(f"{binding}.check_cudnn_version", lambda: 92000)
    monkeypatch.setattr(f"{binding}.check_compute_capability", lambda _: True)

    def loss(q, v, ids):
        return jp.nn.AttentionCore()(q, q[:, :, :2], v, ids).astype(F32).sum()

    shapes = [((2, 2048, 4, 24), BF16), ((2, 2048, 2, 16), BF16), ((2, 2048), jnp.int32)]
    with jp.use_kernels(attention="cudnn", device=HOPPER):
        traced = jax.jit(jax.grad(loss, (0, 1))).trace(*(jax.ShapeDtypeStruct(*x) for x in shapes))
    found = list(equations(traced.jaxpr))
    assert sum(e.primitive.name == "dot_product_attention_bwd_wrapper" for e in found) == 2
    assert all(x.aval.shape.count(2048) < 2 for e in found for x in e.outvars)

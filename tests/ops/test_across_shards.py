"""Each op that looks across tokens, on shards of a sequence, against a definition on all of it."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from jaxprec.ops import context_attention
from jaxprec.ops.carried_state import add_carried_state
from jaxprec.ops.chunked_scan import chunked_scan
from jaxprec.ops.convolution import convolve_and_silu
from jaxprec.ops.packing import look_ahead
from jaxprec.parallel.context import ContextGroup
from support import BF16, exhaustive, normal, relative_error, with_gradients

pytestmark = pytest.mark.whole_steps

GROUP = ContextGroup(("context",))
# One that spans every shard, one that ends at a border, ids that come again, and padding.
SEGMENTS = np.array([[1] * 42, [1] * 14 + [2] * 1 + [1] * 20 + [3] * 3 + [0] * 4], np.int32)


def sharded(fn, devices, whole=()):
    """`fn` on sequence shards of its arguments, but for those at the places `whole`."""
    mesh, tokens = Mesh(jax.devices()[:devices], GROUP.axes), P(None, *GROUP.axes)

    def run(*args):
        specs = tuple(P() if at in whole else tokens for at in range(len(args)))
        return jax.shard_map(fn, mesh=mesh, in_specs=specs, out_specs=tokens, check_vma=False)(
            *args
        )

    return run


def documents(ids):
    return np.cumsum(np.diff(ids, prepend=-1, axis=1) != 0, axis=1)


def stock_attention(q, k, v, causal, ids=SEGMENTS):
    mask = jnp.asarray(documents(ids)[:, None, :, None] == documents(ids)[:, None, None, :])
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        return jax.nn.dot_product_attention(q, k, v, mask=mask, is_causal=causal, scale=0.4)


def attention_on(devices, causal, ids=SEGMENTS):
    attend = functools.partial(
        context_attention.context_attention, group=GROUP, causal=causal, scale=0.4
    )
    return lambda *qkv: sharded(attend, devices)(*qkv, ids)


def operands(heads, key_heads, dtype=np.float32, length=42):
    counts = heads, key_heads, key_heads, heads
    return [normal(seed, (2, length, n, 8), dtype) for seed, n in enumerate(counts)]


@pytest.mark.parametrize(
    ("devices", "heads", "key_heads", "causal"),
    [
        (2, 4, 2, True),
        (3, 4, 2, True),  # From here on the heads do not divide, and queries are striped.
        pytest.param(2, 3, 3, False, marks=pytest.mark.slow),
        exhaustive(7, 2, 1, True),
        exhaustive(6, 4, 4, False),
        exhaustive(6, 6, 1, True),
    ],
)
def test_attention_equals_jaxs_on_whole_sequences(devices, heads, key_heads, causal):
    *qkv, dy = operands(heads, key_heads)
    found = with_gradients(attention_on(devices, causal), *qkv, cotangent=dy)
    stock = functools.partial(stock_attention, causal=causal)
    for own, expected in zip(found, with_gradients(stock, *qkv, cotangent=dy), strict=True):
        np.testing.assert_allclose(own, expected, atol=1e-5)


@pytest.mark.exhaustive
@pytest.mark.parametrize("causal", [True, False])
def test_stripes_skip_only_hidden_tiles_of_long_rows(causal):
    ids = np.sort(np.random.default_rng(0).integers(0, 40, (2, 1500)) ** 2 // 300).astype(np.int32)
    *qkv, dy = operands(2, 1, length=1500)
    found = with_gradients(attention_on(3, causal, ids), *qkv, cotangent=dy)
    stock = functools.partial(stock_attention, causal=causal, ids=ids)
    assert relative_error(found, with_gradients(stock, *qkv, cotangent=dy)) < 1e-6


@pytest.mark.parametrize("heads", [4, exhaustive(6)])
@pytest.mark.slow
def test_heads_that_are_copied_or_padded_for_a_fused_kernel_change_nothing(monkeypatch, heads):
    """With six, a device's two query heads may have different keys."""
    monkeypatch.setattr(context_attention, "_needs_stripes", lambda *_: False)
    *qkv, dy = operands(heads, 2)
    found = with_gradients(attention_on(3, True), *qkv, cotangent=dy)
    stock = functools.partial(stock_attention, causal=True)
    assert relative_error(found, with_gradients(stock, *qkv, cotangent=dy)) < 1e-6


@pytest.mark.exhaustive
def test_a_nan_in_striped_attention_stays_in_its_document():
    q, k, v, dy = operands(4, 2, BF16)
    results = with_gradients(attention_on(3, True), q, k, v.at[1, 20].set(jnp.nan), cotangent=dy)
    is_nan = [np.isnan(np.asarray(x, np.float32)).any((2, 3)) for x in results]
    assert np.flatnonzero(is_nan[0][1]).tolist() == list(range(20, 35))
    assert not any(x[0].any() or x[1, :15].any() or x[1, 35:].any() for x in is_nan)


def recurrence(x, dt, a, b, c):
    opens = np.diff(SEGMENTS, prepend=-1, axis=1) != 0
    b, c = (jnp.repeat(v, x.shape[2] // v.shape[2], 2) for v in (b, c))

    def step(state, token):
        x, dt, b, c, opens = token
        kept = jnp.where(opens[:, None], 0, jnp.exp(dt * a[None]))[..., None, None]
        state = kept * state + (dt[..., None] * x)[..., None] * b[:, :, None]
        return state, (state * c[:, :, None]).sum(-1)

    tokens = [jnp.swapaxes(v, 0, 1) for v in (x, dt, b, c, opens)]
    return lax.scan(step, jnp.zeros((*x.shape[::2], x.shape[3], 5), x.dtype), tokens)[1].swapaxes(
        0, 1
    )


@pytest.mark.parametrize("devices", [3, exhaustive(2), exhaustive(7)])
@pytest.mark.slow
def test_a_state_space_scan_equals_its_recurrence(devices):
    def scan(x, dt, a, b, c, ids):
        y = chunked_scan(x, dt, a, b, c, jnp.zeros_like(a), ids, 8)
        return add_carried_state(y, x, dt, a, b, c, ids, GROUP)

    x, dy = (normal(seed, (2, 42, 4, 2)) for seed in (0, 1))
    b, c = (normal(seed, (2, 42, 2, 5)) for seed in (2, 3))
    # The first head's state lasts through every shard.
    inputs = x, abs(normal(4, (2, 42, 4))), np.float32([-0.01, -0.1, -1, -300]), b, c
    ours = sharded(scan, devices, whole=[2])
    found = with_gradients(lambda *x: ours(*x, SEGMENTS), *inputs, cotangent=dy)
    for own, expected in zip(found, with_gradients(recurrence, *inputs, cotangent=dy), strict=True):
        assert relative_error(own, expected) < 2e-6


@pytest.mark.parametrize("length", [exhaustive(42), 12])
def test_a_convolution_reaches_into_earlier_shards(length):
    """With shards of two tokens, it reaches over one."""
    ids, x = SEGMENTS[:, -length:], normal(0, (2, length, 3))
    inputs = x, normal(1, (4, 3)), normal(2, (3,))
    ours = sharded(functools.partial(convolve_and_silu, group=GROUP), 6, whole=[1, 2])
    found, expected = (
        with_gradients(lambda *x, fn=fn: fn(*x, ids), *inputs, cotangent=x)
        for fn in (ours, convolve_and_silu)
    )
    assert relative_error(found, expected) < 1e-6


@pytest.mark.parametrize("distance", [1, 8])
def test_looking_ahead_reaches_into_later_shards(distance):
    values, number = np.arange(84, dtype=np.int32).reshape(2, 42), documents(SEGMENTS)
    ahead = functools.partial(look_ahead, distance=distance, context=GROUP)
    found, within = jax.jit(sharded(ahead, 7))(values, SEGMENTS)
    later, other = (np.pad(x[:, distance:], ((0, 0), (0, distance))) for x in (values, number))
    np.testing.assert_array_equal(found, later)
    np.testing.assert_array_equal(within, np.where(other == number, SEGMENTS, 0))

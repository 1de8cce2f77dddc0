"""The run on the host gives what XLA gives when it is told to skip no rounding."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

from jaxprec.audit.twin.blame import Blame
from jaxprec.audit.twin.lockstep import Lockstep
from support import AXIS_TYPES, BF16, F32, f64

X = np.random.default_rng(0).normal(size=(8, 8)).astype(F32)
MESH = "a", "b"


def moves(x):
    at = (x[0, 0] * 99).astype(int)
    return (
        lax.pad(x, x[0, 0], [(1, -2, 1), (-3, 2, 0)]),
        lax.reshape(x, (4, 16), (1, 0)),
        lax.slice(x, (1, 0), (7, 8), (2, 3)),
        lax.dynamic_update_slice(x, lax.dynamic_slice(x, (at, 1), (2, 3)), (2, at)),
        lax.broadcast_in_dim(x[::-1], (8, 2, 8), (0, 2)),
        jnp.stack(jnp.split(jnp.tile(x, (2, 1)), 4), 1),
        lax.select_n(jnp.arange(8) % 3, *jnp.unstack(x[:3], axis=0)),
    )


def arithmetic(x):
    n = (x * 50).astype(jnp.int32)
    return (
        jnp.einsum("abc,cbd->bda", x.reshape(2, 4, 8), x.reshape(8, 4, 2)),
        (x * 3 + 1) / (jnp.abs(x) + 2) % 0.25,
        *(lax.div(n, 7), lax.rem(n, -7), n >> 2, lax.shift_right_logical(n, 3), n << 28),
        (x * 1e3).astype(jnp.int8),
        lax.reduce_precision(x.astype(F32) / 3, 5, 4),
        (x.argmin(0), x.max(1), (x > 0).any(0), x.sum(0)),
    )


def control_flow(x):
    def step(total, row):
        total = lax.cond(row[0] > 0, lambda: total + row, lambda: total * 0.75)
        return total, total[:2]

    halved = lax.while_loop(lambda x: x.max() > 0.1, lambda x: x * 0.625, x)
    return lax.scan(step, x[0], x, reverse=True), halved


def collectives(x):
    def on_each(x):
        index = lax.axis_index(MESH)
        return (
            lax.all_gather(x, "b", axis=1, tiled=True),
            lax.all_to_all(x, "a", 1, 0, tiled=True),
            lax.psum_scatter(x.astype(F32), "a", scatter_dimension=1, tiled=True),
            lax.ppermute(x, "b", [(0, 1), (1, 3)]),
            lax.pmax(x, "b", axis_index_groups=[[0, 3], [1, 2]]),
            lax.psum(x.astype(F32), MESH),
            lax.fori_loop(0, index, lambda _, x: x + 1, x),
        )

    mesh = jax.make_mesh((2, 4), MESH, axis_types=(AXIS_TYPES[0],) * 2)
    specs = {"in_specs": P("b", "a"), "out_specs": P("a", "b")}
    return jax.shard_map(on_each, mesh=mesh, check_vma=False, **specs)(x)


@pytest.mark.parametrize("fn", [moves, arithmetic, control_flow, collectives])
def test_both_sides_are_xlas(fn):
    def both(narrow, wide):
        return jax.tree.leaves(fn(narrow)), jax.tree.leaves(fn(wide))

    x = X.astype(BF16)
    exactly = jax.jit(both, compiler_options={"xla_allow_excess_precision": False})
    owns, twins = exactly(x, x.astype(F32))
    pairs = Lockstep(Blame({}, bool)).run(jax.make_jaxpr(fn)(x), [x])
    for at, (pair, own, twin) in enumerate(zip(pairs, owns, twins, strict=True)):
        assert pair.own.dtype == own.dtype
        np.testing.assert_allclose(f64(pair.own), f64(own), 1e-6, 1e-6, err_msg=str(at))
        if (fn, at) != (arithmetic, 8):  # The twin leaves out `reduce_precision`.
            np.testing.assert_allclose(f64(pair.wide), f64(twin), 1e-5, 1e-5, err_msg=str(at))

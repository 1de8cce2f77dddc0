"""A rule that changes dtypes reaches every kind of body, and leaves the rest of the program."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend import source_info_util
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

from jaxprec.programs.compiler import equations
from jaxprec.programs.interpreter import Interpreter, as_traced, in_dtype


class WideSines(Interpreter):
    def primitive(self, equation, inputs):
        if equation.primitive.name == "sin":
            return in_dtype(equation, inputs, jnp.float32)
        return as_traced(equation, inputs)


def interpreted(fn):
    return lambda x: WideSines().run(jax.make_jaxpr(fn)(x), x)[0]


@jax.custom_jvp
def with_jvp(x, count):
    return jnp.sin(x), count


with_jvp.defjvp(lambda xs, dxs: (with_jvp(*xs), (3 * jnp.sin(xs[0]) * dxs[0], dxs[1])))


@jax.custom_vjp
def with_vjp(x, count):
    return jnp.sin(x), count


with_vjp.defvjp(lambda *xs: (with_vjp(*xs), xs[0]), lambda x, dy: (3 * jnp.sin(x) * dy[0], None))


def sharded(x):
    mesh = jax.make_mesh((2,), ("a",), (AxisType.Auto,), devices=jax.devices()[:2])
    inner = lambda x: with_vjp(x, 1)[0] + with_jvp(x, 1)[0]  # noqa: E731
    return jax.shard_map(inner, mesh=mesh, in_specs=P("a"), out_specs=P("a"))(x)


BODIES = {
    "jit": jax.jit(lambda x: jnp.sin(x)),
    "scan": lambda x: lax.scan(lambda c, _: (with_vjp(c, 1)[0], None), x, length=2)[0],
    "while": lambda x: lax.while_loop(lambda c: c[0] > 0.75, jnp.sin, lax.stop_gradient(x)) * x,
    "cond": lambda x: lax.cond(x[0] > 0, jnp.sin, lambda x: x, x),
    "remat": jax.checkpoint(jnp.sin),
    "differentiated remat": jax.grad(lambda x: jax.checkpoint(jnp.cos)(x).sum()),
    "shard_map": sharded,
    "custom_jvp": lambda x: with_jvp(x, 1)[0],
    "custom_vjp": lambda x: with_vjp(x, 1)[0],
}


@pytest.mark.parametrize("kind", BODIES)
def test_the_rule_reaches_inside(kind):
    fn, x = BODIES[kind], np.array([1, 0.5], jnp.bfloat16)
    program = jax.make_jaxpr(interpreted(fn))(x)
    sines = [e.outvars[0].aval.dtype for e in equations(program) if e.primitive.name == "sin"]
    assert set(sines) == {np.dtype("float32")}

    def both(fn):
        return jax.value_and_grad(lambda x: fn(x).astype(jnp.float32).sum())

    ours, theirs = jax.jit(lambda x: (both(interpreted(fn))(x), both(fn)(x)))(x)
    for a, b in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(np.float32(a), np.float32(b), rtol=0.02)


def test_a_jit_keeps_its_shardings():
    mesh = jax.make_mesh((2,), ("a",), (AxisType.Auto,), devices=jax.devices()[:2])
    sharding = jax.NamedSharding(mesh, P("a"))
    fn = jax.jit(lambda x: jnp.sin(x), in_shardings=sharding, out_shardings=sharding)
    assert interpreted(fn)(np.ones(2, jnp.bfloat16)).sharding == sharding


def test_lines_scopes_and_recomputation_are_kept():
    def fn(x):
        with jax.named_scope("outer"):
            y = jax.nn.silu(x)
        return jax.grad(lambda x: jax.checkpoint(jnp.cos)(x).sum())(y)

    program = jax.make_jaxpr(interpreted(fn))(np.ones(2, jnp.bfloat16))
    inner = next(e for e in equations(program) if e.primitive.name == "logistic")
    assert str(inner.source_info.name_stack) == "outer"
    assert f"py:{fn.__code__.co_firstlineno + 2}:" in source_info_util.summarize(inner.source_info)
    assert [e.params["differentiated"] for e in equations(program) if "policy" in e.params] == [
        True
    ]

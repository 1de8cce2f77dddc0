"""What autocast computes, beside the same thing written by hand, and under other transforms."""

import functools

import flax.linen as linen
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxprec as jp
from jaxprec.convert.autocast import autocast
from jaxprec.programs.marked import marked_p, marking
from support import (
    AXIS_TYPES,
    BF16,
    F32,
    exhaustive,
    f64,
    normal,
    relative_error,
    require,
    user_mesh,
)
from support import plain_jax as plain
from support.plain_jax import TOKENS, dtypes_of, in_bf16, matrices, precisions

FP8, BF = jp.Policy.named("fp8"), jp.Policy.named("bf16")
PARAMS, X = plain.stacked(plain.transformer()), normal(9, (8, 16))
W = matrices(a=(16, 32), b=(32, 16))
ROUNDING = {"xla_allow_excess_precision": False}


def residual(w, x):
    return x + jax.nn.relu(x @ w["a"]) @ w["b"]


def energy(fn):
    return lambda w, x: (fn(w, x) ** 2).sum()


def with_own_gradient(w, x):
    @jax.custom_vjp
    def dense(x, w):
        return x @ w

    dense.defvjp(lambda x, w: (x @ w, (x, w)), lambda kept, dy: (dy @ kept[1].T, kept[0].T @ dy))
    return x + dense(jax.nn.relu(dense(x, w["a"])), w["b"])


@pytest.fixture(scope="module")
def by_hand():
    def fn(w, x):
        dot = functools.partial(jp.fp8.dot_general, dimension_numbers=(((1,), (0,)), ((), ())))
        h = jax.nn.relu(dot(x.astype(BF16), w["a"], preferred_element_type=BF16))
        return x + dot(h, w["b"], preferred_element_type=F32)

    return jax.jit(jax.grad(energy(fn)))(W, X)


def per_row(w, x):
    return jax.vmap(lambda row: row + w["b"].T @ jax.nn.relu(w["a"].T @ row))(x)


GRADIENTS = {
    "outside": lambda: jax.grad(autocast(energy(residual), FP8)),
    "inside": lambda: autocast(jax.grad(energy(residual)), FP8),
    "inside, with remat": lambda: autocast(jax.grad(energy(jax.checkpoint(residual))), FP8),
    "a custom gradient": lambda: jax.grad(autocast(energy(with_own_gradient), FP8)),
    "weights on the left": lambda: jax.grad(autocast(energy(per_row), FP8)),
    "twice": lambda: jax.grad(autocast(autocast(energy(residual), FP8), FP8)),
}


@pytest.mark.filterwarnings("ignore:The function given to autocast")
@pytest.mark.parametrize("how", GRADIENTS)
def test_all_three_passes_are_in_the_format(how, by_hand):
    gradients = jax.jit(GRADIENTS[how]())(W, X)
    assert all(x.dtype == F32 for x in gradients.values())
    assert relative_error(gradients, by_hand) < 1e-5


@pytest.mark.slow
def test_a_transformers_gradient_is_nearer_than_a_plain_casts():
    def gradients(params):
        losses = plain.loss, in_bf16(plain.loss), autocast(plain.loss, BF)
        return [jax.grad(fn)(params, TOKENS) for fn in losses]

    exact, cast, ours = jax.jit(gradients, compiler_options=ROUNDING)(PARAMS)
    assert 1e-3 < relative_error(ours, exact) < relative_error(cast, exact)


def test_every_derivative_of_bf16_under_vmap():
    def fn(w, x):
        y = jnp.einsum("kbn,mbk->bnm", jnp.tanh(x @ w["a"]).reshape(4, 2, 32), x.reshape(16, 2, 4))
        return jnp.tanh(y / 4).sum()

    def derivatives(fn):
        xs, ws = jnp.stack([X, -X / 2], axis=1), jax.tree.map(lambda w: jnp.stack([w, w / 2]), W)
        return [
            jax.jvp(fn, (W, X), (W, X))[1],
            jax.grad(lambda w, xs: jax.vmap(fn, (None, 1))(w, xs).sum(), (0, 1))(W, xs),
            jax.grad(lambda ws, x: jax.vmap(fn, (0, None))(ws, x).sum(), (0, 1))(ws, X),
            jax.jvp(lambda w: jax.grad(fn)(w, X), (W,), (W,))[1],
        ]

    ours, exact = jax.jit(lambda: (derivatives(autocast(fn, BF)), derivatives(fn)))()
    for a, b in zip(ours, exact, strict=True):
        assert relative_error(a, b) < 0.03


def test_a_crowded_lookup_has_its_whole_gradient():
    fn = in_bf16(lambda table, ids: table[ids].astype(F32).sum())
    gradient = jax.jit(jax.grad(autocast(fn, BF)))(jnp.ones((2, 1)), np.zeros(1001, np.int32))
    assert gradient.tolist() == [[1001], [0]]


def test_a_narrowed_sample_is_uniform():
    def draw(logits, key):
        return jax.random.categorical(key, logits.astype(BF16), shape=(200,))

    drawn = jax.jit(autocast(draw, BF))(jnp.zeros(2000), jax.random.key(0))
    assert 850 < drawn.mean() < 1150


@pytest.mark.parametrize("policy", [BF, exhaustive(FP8)])
def test_value_and_grad_sees_every_weights_matmul(policy):
    ours = jax.jit(jp.value_and_grad(energy(residual), policy))(W, X)[1]
    expected = jax.jit(jax.grad(autocast(energy(residual), policy)))(W, X)
    assert relative_error(ours, expected) < 0.005
    with marking():
        program = jax.make_jaxpr(autocast(residual, policy))(W, X)
    assert sum(x.primitive is marked_p for x in program.eqns) == 2


def test_what_must_not_be_rounded_is_not():
    def fn(w, x, position):
        h = x @ w["a"]
        lowest = jnp.where(h > 9, h, jnp.finfo(F32).min).max(-1)
        is_largest = (biased := h + w["a"][:1]) == biased.max(-1, keepdims=True)
        solved = jnp.linalg.inv(w["a"][:, :16])
        return lowest, is_largest, position + 0 * h, solved, jnp.tanh(h) @ w["b"], 3, "text"

    position = jnp.full((8, 32), 1000.25)
    exact = jax.jit(lambda: fn(W, X, position)[3])()
    *_, three, text = autocast(fn, BF)(W, X, position)
    lowest, is_largest, moved, solved = jax.jit(lambda: autocast(fn, BF)(W, X, position)[:4])()
    assert np.isfinite(lowest).all()
    assert np.asarray(is_largest).any(-1).all()
    np.testing.assert_array_equal(moved, position)
    np.testing.assert_array_equal(solved, exact)
    assert (three, text) == (3, "text")


def test_experts_in_a_ragged_dot():
    w, sizes = normal(0, (2, 16, 16)), np.array([3, 5], np.int32)
    fn = autocast(lambda w, x: lax.ragged_dot(x, w, sizes), FP8)
    assert precisions(fn, w, X) == {"": ("weight", "fp8")}
    exact = np.concatenate([f64(X[:3]) @ f64(w[0]), f64(X[3:]) @ f64(w[1])])
    assert 0.01 < relative_error(jax.jit(fn)(w, X), exact) < 0.06


@pytest.mark.parametrize("axis_type", AXIS_TYPES)
@pytest.mark.parametrize(
    ("policy", "inside"), [(BF, False), (FP8, False), exhaustive(BF, True), exhaustive(FP8, True)]
)
@pytest.mark.slow
def test_a_mesh_gives_one_devices_gradient(axis_type, policy, inside):
    def fn(w, x, rows=None):
        return ((x + jnp.dot(jnp.tanh(x @ w["a"]), w["b"], out_sharding=rows)) ** 2).sum()

    def gradient(fn):
        return jax.jit(autocast(jax.grad(fn), policy) if inside else jax.grad(autocast(fn, policy)))

    expected, mesh = gradient(fn)(W, X), user_mesh(axis_type)
    specs = {"a": P(None, "model"), "b": P("model")}, P("rows")
    w, x = jax.device_put((W, X), jax.tree.map(functools.partial(NamedSharding, mesh), specs))
    with jax.set_mesh(mesh):
        rows = P("rows") if mesh.explicit_axes else None
        gradients = gradient(functools.partial(fn, rows=rows))(w, x)
    assert relative_error(gradients, expected) < 0.01
    assert gradients["a"].sharding.is_equivalent_to(w["a"].sharding, 2)


@pytest.mark.parametrize("policy", [BF, exhaustive(FP8)])
def test_inside_a_shard_map(policy):
    mesh = user_mesh(AXIS_TYPES[0])
    fn = jax.shard_map(residual, mesh=mesh, in_specs=(P(), P("rows")), out_specs=P("rows"))
    ours, exact = (jax.jit(jax.grad(energy(f)))(W, X) for f in (autocast(fn, policy), residual))
    assert 1e-3 < relative_error(ours, exact) < (0.01 if policy is BF else 0.15)


class Stateful(nnx.Module):
    def __init__(self, rngs):
        self.first, self.last = nnx.Linear(16, 8, rngs=rngs), nnx.Linear(8, 4, rngs=rngs)
        self.norm, self.rngs, self.same_rngs = nnx.BatchNorm(8, rngs=rngs), rngs, rngs

    def __call__(self, x, *, mode):
        h = self.norm(self.first(x))
        self.hidden = nnx.Intermediate(h)
        keys = self.rngs(), self.same_rngs()
        return self.last(h), [jax.random.key_data(key) for key in keys] if mode == "train" else None


def test_nnx_state_changes_as_it_does_without():
    def call(model, x, **options):
        return model(x, mode=options["mode"])

    results = []
    for fn in (call, autocast(call, BF)):
        model = Stateful(nnx.Rngs(0))
        y, keys = nnx.jit(functools.partial(fn, mode="train"))(model, X)
        results.append(
            (y, model.norm.mean[...], model.hidden.get_value(), keys, model.rngs.default.count[...])
        )
    exact, ours = results
    for a, b in zip(ours[:3], exact[:3], strict=True):
        assert 0 < relative_error(a, b) < 0.02
    np.testing.assert_equal(*jax.device_get((ours[3:], exact[3:])))
    shapes = nnx.eval_shape(lambda: Stateful(nnx.Rngs(0)))
    found = autocast(call, FP8).report(shapes, X, mode="train").matmuls
    assert [(x.weight, x.kind) for x in found] == [
        ("first/kernel", "weight"),
        ("last/kernel", "head"),
    ]


def _linen():
    model = linen.Sequential([linen.Dense(8), linen.relu, linen.Dense(8), linen.Dense(4)])
    return model.apply, jax.eval_shape(model.init, jax.random.key(0), X)


def _equinox():
    import equinox

    model = equinox.filter_eval_shape(equinox.nn.MLP, 16, 4, 8, 2, key=jax.random.key(0))
    return lambda model, x: jax.vmap(model)(x), model


def _haiku():
    import haiku

    model = haiku.without_apply_rng(haiku.transform(lambda x: haiku.nets.MLP([8, 8, 4])(x)))
    return model.apply, jax.eval_shape(model.init, jax.random.key(0), X)


@pytest.mark.parametrize("library", ["flax", "equinox", "haiku"])
def test_other_libraries(library, request):
    require(request, library, "test")
    fn, weights = {"flax": _linen, "equinox": _equinox, "haiku": _haiku}[library]()
    fn = autocast(fn, jp.Policy.named("fp8", exempt_first_layers=1))
    found = [*precisions(fn, weights, X).values()]
    assert found == [("weight", "bfloat16"), ("weight", "fp8"), ("head", "bfloat16")]
    arrays = [x for x in jax.tree.leaves(weights) if isinstance(x, jax.ShapeDtypeStruct)]

    def call(arrays):
        new = iter(arrays)
        return fn(jax.tree.map(lambda x: next(new) if hasattr(x, "shape") else x, weights), X)

    assert jax.eval_shape(call, arrays).dtype == F32
    assert "bfloat16" in dtypes_of("dot_general", call, arrays)

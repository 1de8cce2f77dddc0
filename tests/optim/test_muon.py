"""Muon beside optax's, which is given the same matrices one by one."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx, serialization

import jaxprec as jp
from jaxprec.errors import InputError, PrecisionError
from jaxprec.optim import Matrix
from jaxprec.programs.compiler import equations
from support import exhaustive, normal
from support.muon import by_optax, updates_of
from support.training import tiny_deepseek, tiny_llama, tiny_nemotron

EXACT = {"moment_dtype": jnp.float32}
SWAPPED = optax.contrib.MuonDimensionNumbers(1, 0)


def drawn(shapes, seed=0):
    return {name: normal(seed + at, shape) for at, (name, shape) in enumerate(shapes.items())}


def taken(params, **options):
    state = jax.eval_shape(jp.optim.muon(1, **options).init, params)
    return {"/".join(path): matrix for path, matrix in state.matrices}


@pytest.mark.parametrize(
    "options",
    [
        {},
        exhaustive({"nesterov": False, "beta": 0.8, "ns_steps": 3, "consistent_rms": 0.2}),
        exhaustive({"ns_coeffs": ((4.0, -6.8, 2.9), (3.9, -6.3, 2.6), (2.8, -3.0, 1.2))}),
        exhaustive({"weight_decay": 0.3, "adam_weight_decay": 0.1, "adam_learning_rate": 0.5}),
        exhaustive(
            {"weight_decay": 0.3, "weight_decay_mask": lambda x: {k: k == "row" for k in x}}
        ),
    ],
)
def test_with_fp32_state_it_is_optaxs(options):
    # The two largest are past the size from which the products are our own.
    shapes = {"wide": (7, 20), "tall": (230, 193), "long": (400, 193), "row": (1, 6), "bias": (5,)}
    params, gradients = drawn(shapes), [drawn(shapes, 10 * step) for step in (1, 2, 3)]
    with jax.numpy_dtype_promotion("standard"):
        expected, _ = updates_of(optax.contrib.muon(1.0, **options), params, gradients)
    found, _ = updates_of(jp.optim.muon(1.0, **options, **EXACT), params, gradients)
    chex.assert_trees_all_close(found, expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize("decay", [0.95, exhaustive(0.5)])
def test_steps_in_pairs_stay_accurate_where_few_directions_dominate(decay):
    rng = np.random.default_rng(0)
    mixing = rng.normal(size=(192, 192)) * decay ** np.arange(192)
    gradient = {"w": (mixing @ rng.normal(size=(192, 768))).astype(np.float32)}
    u, s, vt = np.linalg.svd(gradient["w"].astype(np.float64), full_matrices=False)
    s /= np.linalg.norm(s)
    for _ in range(5):
        s = 3.4445 * s - 4.7750 * s**3 + 2.0315 * s**5

    def error(optimizer):
        with jax.numpy_dtype_promotion("standard"):
            found, _ = updates_of(optimizer, gradient, [gradient])
        return np.linalg.norm(np.asarray(found["w"][0]) + 2 * (u * s) @ vt)

    assert error(jp.optim.muon(1.0, **EXACT)) < 2 * error(optax.contrib.muon(1.0)) < 0.01


def test_each_expert_and_each_segment_is_a_matrix_of_its_own():
    shapes = {"experts": (3, 6, 14), "heads": (6, 2, 4)}
    roles = {"experts": Matrix(widths=(4, 6, 4)), "heads": Matrix(0, (1, 2))}
    params, gradients = drawn(shapes), [drawn(shapes, 10), drawn(shapes, 20)]
    found, _ = updates_of(jp.optim.muon(1.0, roles=roles, **EXACT), params, gradients)
    flat = [own | {"heads": own["heads"].reshape(6, 8)} for own in gradients]
    expected = by_optax(flat, {"experts": (4, 6, 4)})
    expected["heads"] = expected["heads"].reshape(2, 6, 2, 4)
    chex.assert_trees_all_close(found, expected, rtol=0, atol=1e-5)


def test_bf16_momentum_is_half_the_state_and_does_not_stall():
    params = {"w": np.zeros((2, 512), np.float32)}
    gradients = [{"w": np.ones((2, 512), jnp.bfloat16)}] * 1000

    def momentum(**options):
        _, state = updates_of(jp.optim.muon(1.0, beta=0.999, **options), params, gradients)
        assert sum(x.nbytes for x in jax.tree.leaves(state) if x.ndim) == 2 * params["w"].size
        widened = jp.optim.cast_moments(state, jnp.float32)
        return optax.tree.get(widened.inner.inner_states["muon"], "mu")["w"].mean()

    assert momentum() == pytest.approx(1 - 0.999**1000, rel=0.01)
    assert momentum(rounding="nearest") < 0.4


def test_no_product_may_run_as_tf32():
    params, optimizer = drawn({"small": (4, 8), "large": (200, 400)}), jp.optim.muon(1.0)
    jaxpr = jax.make_jaxpr(lambda x: optimizer.update(x, optimizer.init(x), x))(params)
    found = {x.params["precision"] for x in equations(jaxpr) if x.primitive.name == "dot_general"}
    assert found == {(jax.lax.Precision.HIGHEST,) * 2}


@pytest.mark.parametrize(
    ("build", "fused"),
    [
        (tiny_llama, {"attention/qkv": (64, 32, 32), "mlp/gate_up": (64, 64)}),
        (tiny_deepseek, {"kv_down": (16, 4), "experts/gate_up": (32, 32)}),
        (tiny_nemotron, {"project": (24, 24, 10, 10, 4), "experts/up": ()}),
    ],
)
def test_our_models_state_says_as_much_as_their_layers(build, fused):
    model = nnx.eval_shape(build)
    state = nnx.state(model, nnx.Param)
    found = taken(state)
    assert found == taken(nnx.to_pure_dict(state), roles=model)
    for end, widths in fused.items():
        assert {x.widths for at, x in found.items() if at.endswith(f"{end}/kernel")} == {widths}
    kernels = {"/".join(map(str, at)) for at, _ in nnx.to_flat_state(state) if at[-1] == "kernel"}
    assert set(found) == kernels - {"head/kernel"}


class Block(nnx.Module):
    def __init__(self, rngs):
        self.norm = nnx.LayerNorm(8, rngs=rngs)
        self.attend = nnx.MultiHeadAttention(2, 8, decode=False, rngs=rngs)
        self.mix = nnx.Einsum("btd,hdk->bthk", (2, 8, 3), rngs=rngs)
        self.rates = nnx.Param(jnp.ones(8))


class Others(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.tokens = nnx.Embed(11, 8, rngs=rngs)
        self.blocks = nnx.vmap(lambda key: Block(nnx.Rngs(key)))(jax.random.split(rngs(), 3))
        self.stem = nnx.Conv(8, 8, (3, 3), rngs=rngs)
        self.depthwise = nnx.Conv(8, 8, 3, feature_group_count=8, rngs=rngs)
        self.output = nnx.Linear(8, 11, rngs=rngs)


def test_flaxs_layers_are_read_as_they_multiply():
    model = nnx.eval_shape(Others)
    to_heads = {
        f"blocks/attend/{x}/kernel": Matrix(-3, (-2, -1)) for x in ("query", "key", "value")
    }
    assert taken(nnx.state(model, nnx.Param), roles=model) == to_heads | {
        "blocks/attend/out/kernel": Matrix((-3, -2), -1),
        "blocks/mix/kernel": Matrix(-2, (-3, -1)),
        "stem/kernel": Matrix((-4, -3, -2), -1),
    }


def test_a_bare_tree_is_read_by_its_names_and_shapes():
    class Net(linen.Module):
        @linen.compact
        def __call__(self, ids):
            x = linen.Conv(8, (3,))(linen.Embed(11, 8)(ids))
            return linen.Dense(11)(linen.MultiHeadAttention(2, name="a")(linen.Dense(8)(x)))

    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        params = jax.eval_shape(Net().init, jax.random.key(0), np.zeros((1, 4), int))["params"]
    own = drawn({"wpe": (5, 8), "experts": (3, 8, 4), "token": (1, 1, 8), "skipped": (8, 8)})
    params |= own | {"ln_1": drawn({"g": (3, 8)})}
    to_heads = {f"a/{name}/kernel": Matrix(-3, (-2, -1)) for name in ("query", "key", "value")}
    assert taken(params, adam_for=["skip"]) == to_heads | {
        "a/out/kernel": Matrix((-3, -2), -1),
        "Conv_0/kernel": Matrix((-3, -2), -1),
        "Dense_1/kernel": Matrix(),
        "experts": Matrix(),
    }


def test_flaxs_optimizer_splits_a_fused_kernel_too():
    model = jp.nn.NormLinear(jp.nn.RMSNorm(6, rngs=nnx.Rngs(0)), [4, 9], rngs=nnx.Rngs(0))
    chain = optax.chain(optax.scale(2.0), jp.optim.muon(1.0, **EXACT))
    optimizer = nnx.Optimizer(model, chain, wrt=nnx.Param)
    gradients = jax.tree.map(lambda x: normal(0, x.shape), nnx.state(model, nnx.Param))
    before, step = np.array(model.linear.kernel[...]), nnx.jit(lambda m, o, g: o.update(m, g))
    for _ in range(2):
        step(model, optimizer, gradients)
    expected = by_optax([{"w": normal(0, (6, 13))}] * 2, {"w": (4, 9)})["w"].sum(0)
    np.testing.assert_allclose(model.linear.kernel[...] - before, expected, atol=1e-5)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "make",
    [
        lambda muon: optax.inject_hyperparams(muon)(1.0),
        lambda muon: optax.MultiSteps(muon(1.0), 2),
        lambda muon: optax.apply_if_finite(muon(optax.linear_schedule(1.0, 0.5, 2)), 1),
        lambda muon: optax.masked(muon(1.0), {"a": True, "b": False, "c": True}),
        lambda muon: muon(
            1.0, muon_weight_dimension_numbers=lambda _: {"a": None, "b": SWAPPED, "c": None}
        ),
    ],
)
def test_it_goes_wherever_optaxs_does(make):
    shapes = {"a": (4, 6), "b": (5, 3), "c": (3,)}
    params, gradients = drawn(shapes), [drawn(shapes, 10), drawn(shapes, 20)]
    with jax.numpy_dtype_promotion("standard"):
        found, state = updates_of(make(jp.optim.muon), params, gradients)
        expected, _ = updates_of(make(optax.contrib.muon), params, gradients)
    chex.assert_trees_all_close(found, expected, atol=0.05)
    chex.assert_trees_all_equal(
        serialization.from_bytes(state, serialization.to_bytes(state)), state
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ns_steps": 0}, "ns_steps must be a positive Python int, not 0"),
        ({"ns_coeffs": "dion"}, "ns_coeffs must be three numbers"),
        ({"roles": {"w": "matrx", "b": None}}, "Did you mean 'matrix'"),
        ({"roles": {"w": "matrix"}}, "has nothing for b"),
        ({"roles": "matrix"}, r"b has shape \(3,\) and is read as"),
        ({"roles": {"w": Matrix(widths=(1, 1)), "b": None}}, "add up to its 3 columns"),
        ({"adam_for": ["head"]}, "'head' is to be left to AdamW, but is in no"),
    ],
)
def test_a_mistake_is_named(options, message):
    params = drawn({"w": (2, 3), "b": (3,)})
    with pytest.raises(InputError, match=message):
        updates_of(jp.optim.muon(1.0, **options), params, [params])


def test_narrow_parameters_are_refused():
    with pytest.raises(PrecisionError, match="w is bfloat16"):
        jp.optim.muon(1.0).init({"w": np.ones((2, 2), jnp.bfloat16)})

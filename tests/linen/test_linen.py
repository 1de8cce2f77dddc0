import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn

import jaxprec as jp
from jaxprec import audit
from support import AXIS_TYPES, BF16, F32, exhaustive, normal, relative_error, user_mesh
from support.linen_model import Transformer, loss, users_step

KEY, IDS = jax.random.key(0), np.random.default_rng(0).integers(0, 8, (8, 32), np.int32)
BIASED = {"bias_init": nn.initializers.normal(1)}
LAYERS = {
    "Dense": ((24,), BIASED),
    "DenseGeneral": (((3, 5),), BIASED | {"axis": (1, 2), "batch_dims": (0,)}),
    "Einsum": (((40, 3, 5), "btd,dhk->bthk"), BIASED),
    "RMSNorm": ((), {}),
    "LayerNorm": ((), BIASED | {"feature_axes": 1}),
}


@pytest.mark.parametrize("name", [x if x == "Einsum" else exhaustive(x) for x in LAYERS])
def test_a_layer_takes_flaxs_arguments_and_variables(name):
    (args, options), x = LAYERS[name], normal(0, (2, 6, 40), F32)
    theirs, ours = (getattr(home, name)(*args, **options) for home in (nn, jp.linen))
    expected, variables = theirs.init_with_output(KEY, x)
    chex.assert_trees_all_equal(ours.init(KEY, x), variables)
    assert relative_error(ours.apply(variables, x), expected) < 1e-6
    narrow = ours.clone(dtype=BF16).apply(variables, x)
    assert (narrow.dtype, relative_error(narrow, expected) < 0.01) == (BF16, True)
    if "Norm" not in name:
        assert (
            0.01 < relative_error(ours.clone(matmul="mxfp8").apply(variables, x), expected) < 0.06
        )


def test_the_embeddings_gradient_counts_past_256():
    layer, ids = jp.linen.Embed(2, 3, dtype=BF16), jnp.zeros(1000, int)
    variables = nn.Embed(2, 3).init(KEY, ids)
    gradient = jax.grad(lambda v: layer.apply(v, ids).astype(F32).sum())(variables)
    assert gradient["params"]["embedding"][:, 0].tolist() == [1000, 0]
    logits = layer.apply(variables, jnp.eye(3), method="attend")
    assert relative_error(logits, variables["params"]["embedding"].T) < 0.01


@functools.cache
def stock():
    variables = nn.unbox(jax.jit(Transformer().init)(KEY, IDS))
    return variables, jax.jit(jax.grad(functools.partial(loss, Transformer())))(variables, IDS)


@pytest.mark.slow
@pytest.mark.whole_steps
@pytest.mark.parametrize(
    ("preset", "least", "most"),
    [exhaustive("fp32", 0, 1e-5), ("bf16", 1e-4, 0.03), exhaustive("fp8-block", 0.03, 0.25)],
)
def test_a_converted_module_computes_flaxs_function_from_flaxs_variables(preset, least, most):
    model = jp.linen.apply_policy(Transformer(BF16), jp.Policy.named(preset))
    variables, expected = stock()
    chex.assert_trees_all_equal_shapes_and_dtypes(
        nn.unbox(jax.eval_shape(model.init, KEY, IDS)), variables
    )
    found = jax.jit(jax.grad(functools.partial(loss, model)))(variables, IDS)
    assert least <= relative_error(found, expected) < most


def test_a_converted_module_audits_clean():
    def rules(model):
        variables = jax.eval_shape(model.init, KEY, IDS)
        return {
            f.rule
            for f in audit.check(jax.grad(functools.partial(loss, model)), variables, IDS).findings
        }

    assert rules(Transformer(BF16)) == {"narrow-scatter", "narrow-softmax"}
    assert not rules(jp.linen.apply_policy(Transformer(BF16), jp.Policy.named("mxfp8")))


@pytest.mark.whole_steps
@pytest.mark.parametrize("axis_type", [exhaustive(AXIS_TYPES[0]), AXIS_TYPES[1]])
@pytest.mark.slow
def test_it_trains_in_a_users_jit_on_a_users_mesh(axis_type):
    model = jp.linen.apply_policy(Transformer(), jp.Policy.named("mxfp8"))
    step, *shapes = users_step(model, mesh := user_mesh(axis_type), IDS.shape)
    (start, gradient), losses = stock(), []
    variables, ids = jax.device_put([start, IDS], jax.tree.map(lambda x: x.sharding, shapes))
    with jax.set_mesh(mesh):
        first = jax.device_get(step(variables, ids)[0])
        for _ in range(12):
            variables, value = step(variables, ids)
            losses.append(float(value))
    assert relative_error(jax.tree.map(lambda a, b: (a - b) / 0.1, start, first), gradient) < 0.25
    assert losses[-1] < losses[0] / 10
    assert variables["params"]["layers"]["up"]["kernel"].addressable_shards[0].data.shape == (
        2,
        64,
        64,
    )


class Parts(nn.Module):
    def setup(self):
        self.first, self.conv = nn.jit(nn.Dense)(32), nn.Conv(4, 3)
        self.last = jp.linen.Dense(4)

    def encode(self, x):
        return self.first(x)

    def __call__(self, x):
        return self.last(self.conv(self.encode(x)))


def test_paths_choose_layers_and_the_report_says_what_was_reached():
    x, policy = jnp.ones((1, 5, 8)), jp.Policy.named("mxfp8", overrides={"last": "fp32"})
    model = jp.linen.apply_policy(Parts(), policy)
    report = jp.linen.describe_policy(model, KEY, x)
    assert report.changed == {
        "": "Parts, bfloat16 with MXFP8 matmuls, through autocast",
        "conv": "Conv, bfloat16, through autocast",
        "first": "Dense, bfloat16 with MXFP8 matmuls",
        "last": "Dense, float32",
    }
    assert not report.unchanged

    variables = Parts().init(KEY, x)
    again = jp.linen.apply_policy(model, jp.Policy())
    dtypes = [
        m.apply(variables, x, method="encode").dtype for m in (Parts(), model, again, Parts())
    ]
    assert dtypes == [F32, BF16, F32, F32]
    with pytest.raises(ValueError, match=r"'lats' matches no layer. Did you mean 'last'"):
        jp.linen.apply_policy(Parts(), jp.Policy(overrides={"lats": "bf16"})).init(KEY, x)


def test_a_converted_part_keeps_its_policy_inside_another_module():
    part = jp.linen.apply_policy(nn.Sequential([nn.Dense(4)]), jp.Policy.named("bf16"))
    whole = nn.Sequential([nn.Dense(4), part])
    assert whole.init_with_output(KEY, jnp.ones(3))[0].dtype == BF16
    assert (
        jp.linen.apply_policy(whole, jp.Policy()).init_with_output(KEY, jnp.ones(3))[0].dtype
        == BF16
    )
    assert (
        jp.linen.apply_policy(nn.Dense(4), jp.Policy.named("bf16"))
        .init_with_output(KEY, jnp.ones(3))[0]
        .dtype
        == BF16
    )


def test_the_wrong_kind_of_module_or_policy_is_refused():
    with pytest.raises(ValueError, match=r"use jaxprec\.linen\.apply_policy"):
        jp.apply_policy(nn.Dense(3), jp.Policy())
    with pytest.raises(ValueError, match="Build the module first"):
        jp.linen.apply_policy(nn.Dense, jp.Policy())
    with pytest.raises(ValueError, match="Name them in the policy"):
        jp.linen.apply_policy(nn.Dense(3), jp.Policy(exempt_last_layers=1))
    with pytest.raises(ValueError, match="does not support dot_general"):
        jp.linen.Dense(3, dot_general=jnp.dot)

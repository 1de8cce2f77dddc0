"""An optimizer of one's own sees what it would see in a plain Flax loop, on any mesh."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxprec as jp
from jaxprec import train
from jaxprec.recipe.optimizer import make_optimizer
from jaxprec.recipe.schema import OptimizerSection
from support import normal
from support.training import make_steps

pytestmark = pytest.mark.whole_steps

BATCH = {"x": normal(0, (8, 5)), "y": normal(1, (8, 5))}


@pytest.fixture(autouse=True)
def _as_optax_needs_it():
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


class Net(nnx.Module):
    def __init__(self):
        init = {"kernel_init": lambda _, shape, dtype: normal(2, shape), "rngs": nnx.Rngs(0)}
        self.dense = jp.nn.Linear(5, 5, **init)
        # Paths that end as the sharded kernel's does.
        self.inner = nnx.Dict(dense=nnx.Linear(5, 5, **init))
        self.old = nnx.Dict(dense=nnx.Dict(kernel=nnx.Variable(normal(3, (5, 5)))))

    def __call__(self, x):
        return self.inner["dense"](jnp.tanh(self.dense(x))) @ self.old["dense"]["kernel"][...]


class Squares(train.Task):
    def counts(self, batch):
        return {"rows": len(batch["x"])}

    def loss(self, model, batch, counts):
        return jnp.square(model(batch["x"]) - batch["y"]).sum() / counts["rows"], {}


def plain_loop(optimizer, params):
    graphdef, state, rest = nnx.split(Net(), nnx.Param, ...)

    def loss(params):
        own = jax.tree.unflatten(jax.tree.structure(state), jax.tree.leaves(params))
        return Squares().loss(nnx.merge(graphdef, own, rest), BATCH, {"rows": 8})[0]

    def step(carry, _):
        params, state = carry
        updates, state = optimizer.update(jax.grad(loss)(params), state, params)
        return (optax.apply_updates(params, updates), state), None

    run = jax.jit(lambda params: jax.lax.scan(step, (params, optimizer.init(params)), length=3))
    return jax.tree.leaves(run(params)[0][0])


def on_a_mesh(optimizer, **options):
    steps = make_steps(Net(), task=Squares(), optimizer=optimizer, **{"fsdp": 4} | options)
    state = steps.start(Net())
    for _ in range(3):
        state, _ = steps.train(state, steps.place(BATCH))
    return jax.tree.leaves(jax.device_get(steps.unpadded(state.params)))


def exhaustive(*values):
    return pytest.param(*values, marks=pytest.mark.exhaustive)


@pytest.mark.parametrize(
    ("optimizer", "options"),
    [
        (optax.adafactor(0.1), {}),
        (
            optax.adafactor(0.1, min_dim_size_to_factor=2),
            {"data": 2, "distributed_optimizer": True},
        ),
        (optax.chain(optax.add_noise(1.0, 0.5, key=0), optax.centralize(), optax.sgd(0.01)), {}),
        exhaustive(
            optax.MultiSteps(optax.chain(optax.clip_by_block_rms(0.1), optax.sgd(1)), 2), {}
        ),
        exhaustive(optax.contrib.muon(0.1), {"fsdp": 2, "tensor": 2}),
        exhaustive(optax.lamb(0.1), {}),
        exhaustive(optax.lars(0.1), {}),
        exhaustive(optax.sm3(0.1), {}),
        exhaustive(optax.novograd(0.1), {}),
        exhaustive(optax.adam(0.1, eps=0), {}),
    ],
)
def test_an_optimizer_never_sees_the_padding(optimizer, options):
    expected = plain_loop(optimizer, nnx.to_pure_dict(nnx.state(Net(), nnx.Param)))
    chex.assert_trees_all_close(on_a_mesh(optimizer, **options), expected, rtol=1e-4, atol=1e-5)


def test_the_recipes_adamw_does_not_divide_the_padding_by_zero():
    options = OptimizerSection(learning_rate=0.1, eps=1e-50, weight_decay=0, clip_norm=None)
    found = on_a_mesh(make_optimizer(options, lambda _: 0.1, jnp.float32, seed=0))
    expected = plain_loop(optax.adam(0.1, b2=0.95, eps=0), nnx.state(Net(), nnx.Param))
    chex.assert_trees_all_close(found, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("in_variables", [True, False])
def test_masks_and_labels_may_be_mapped_from_a_flax_state(in_variables):
    params = nnx.state(Net(), nnx.Param)
    if not in_variables:
        params = nnx.map_state(lambda _, variable: variable[...], params)
    decayed = jax.tree.map(lambda x: x.ndim > 1, params)
    labels = jax.tree.map_with_path(lambda path, _: path[0].key, params)
    adamw = optax.adamw(0.1, weight_decay=0.5, mask=decayed)
    frozen = jax.tree.map(lambda label: label == "inner", labels)
    scaled = optax.partition({"dense": optax.trace(0.5), "inner": optax.identity()}, labels)
    optimizer = optax.chain(adamw, scaled, optax.masked(optax.set_to_zero(), frozen))
    found = on_a_mesh(optimizer)
    chex.assert_trees_all_close(found, plain_loop(optimizer, params), rtol=1e-4, atol=1e-5)
    np.testing.assert_array_equal(found[-1], Net().inner["dense"].kernel[...])


class Block(nnx.Module):
    def __init__(self, rngs):
        self.norm = nnx.RMSNorm(8, rngs=rngs)
        self.heads = nnx.LinearGeneral(8, (2, 4), rngs=rngs)
        self.gate = nnx.Dict(gamma=nnx.Param(jnp.ones(8)), mix=nnx.Param(jnp.ones((8, 8))))


class Stacked(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.head = nnx.Linear(8, 8, use_bias=False, rngs=rngs)
        self.table = nnx.Embed(8, 8, rngs=rngs)
        self.head.kernel = self.table.embedding
        self.blocks = nnx.vmap(lambda key: Block(nnx.Rngs(key)))(jax.random.split(rngs(), 2))
        self.experts = jp.nn.GroupedLinear(2, 8, 8, rngs=rngs)
        self.router = nnx.Param(jnp.ones((2, 8)))
        self.token = nnx.Param(jnp.ones((1, 1, 8)))
        self.rates = nnx.Param(jnp.ones((2, 8)), role="vector")


def test_an_optimizer_is_told_roles_that_come_from_the_layers():
    told = []
    make_steps(nnx.eval_shape(Stacked), optimizer=lambda roles: told.append(roles) or optax.sgd(1))
    blocks = {
        "norm": {"scale": "vector"},
        "heads": {"kernel": "matrix", "bias": "vector"},
        "gate": {"gamma": "vector", "mix": "matrix"},
    }
    own = {"router": "matrix", "token": "vector", "rates": "vector"}
    layers = {"head": {"kernel": "embedding"}, "experts": {"kernel": "expert_stack"}}
    assert told == [{"blocks": blocks, **own, **layers}]


def test_a_recipe_does_not_decay_stacked_norms():
    class Nothing(Squares):
        def loss(self, model, batch, counts):
            return batch["x"].sum(), {}

    model = nnx.eval_shape(Stacked)
    nnx.update(model, jax.tree.map(lambda x: np.ones(x.shape, x.dtype), nnx.state(model)))
    options = OptimizerSection(learning_rate=1, weight_decay=0.25)
    optimizer = make_optimizer(options, lambda _: 1.0, jnp.float32, seed=0)
    steps = make_steps(model, task=Nothing(), optimizer=optimizer)
    blocks = steps.train(steps.start(model), BATCH)[0].params["blocks"]
    np.testing.assert_array_equal(blocks["norm"]["scale"], 1)
    np.testing.assert_array_equal(blocks["heads"]["kernel"], 0.75)

"""No step stores a NaN or a new infinity, wherever in the state it would lie."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxprec as jp
from jaxprec.recipe.optimizer import make_optimizer
from jaxprec.recipe.schema import OptimizerSection
from jaxprec.train import Task
from jaxprec.train.updater import Bounded
from support.training import make_steps

pytestmark = pytest.mark.whole_steps


class Net(nnx.Module):
    def __init__(self):
        self.dense = jp.nn.Linear(4, 4, kernel_init=nnx.initializers.ones, rngs=nnx.Rngs(0))
        self.mask = nnx.Variable(jnp.array([0, -jnp.inf]))
        self.gain = nnx.Variable(jnp.ones(()))


class Squares(Task):
    def counts(self, batch):
        return {"tokens": len(batch["x"]), "labels": batch["weight"].sum()}

    def loss(self, model, batch, counts):
        errors = jnp.square(model.dense(batch["x"])).sum(-1) * batch["weight"]
        return errors.sum() / counts["labels"], {"growth": batch["growth"].sum()}

    def after_step(self, model, side):
        model.gain[...] *= jnp.exp(side["growth"])


def batch(x=1.0, weight=1.0, growth=0.0):
    rows = np.ones(4, np.float32)
    return {
        "x": np.outer(rows, rows * np.float32(x)),
        "weight": rows * weight,
        "growth": rows * growth,
    }


def stepper(optimizer, **mesh):
    steps = make_steps(Net(), task=Squares(), optimizer=optimizer, **mesh)
    state = steps.start(Net())

    def step(batch):
        """Whether anything changed, and the metrics."""
        nonlocal state
        before = jax.tree.map(np.array, [state.params, state.variables, state.optimizer])
        state, metrics = steps.train(state, steps.place(batch))
        after = [state.params, state.variables, state.optimizer]
        chex.assert_tree_all_finite([state.params, state.variables["gain"], state.optimizer])
        same = jax.tree.all(jax.tree.map(np.array_equal, before, after))
        return not same, jax.device_get(metrics)

    return step


FOURTH_POWERS = optax.GradientTransformation(
    optax.tree.zeros_like, lambda g, state, params: (g, jax.tree.map(lambda g: g**4, g))
)
CASES = {
    # The last row of the kernel, on one device, has no gradient: its update is 0 / 0.
    "a parameter": (jp.optim.adamw(1e-3, eps=1e-50), batch(x=[1, 1, 1, 0])),
    "a parameter, by optax": (optax.adam(1e-3, eps=0), batch(x=[1, 1, 1, 0])),
    "the optimizer": (optax.chain(FOURTH_POWERS, optax.sgd(1e-30)), batch(x=1e6)),
    "a variable": (optax.sgd(1e-3), batch(growth=100.0)),
}


@pytest.mark.parametrize(("optimizer", "bad"), CASES.values(), ids=CASES)
def test_a_step_with_a_finite_gradient_is_skipped_if_it_would_spoil(optimizer, bad):
    with jax.numpy_dtype_promotion("standard"):
        step = stepper(optimizer, fsdp=2)
        changed, metrics = step(bad)
        assert np.isfinite([metrics["loss"], metrics["grad_norm"]]).all()
        assert (changed, metrics["skipped_steps"], metrics["skipped_in_a_row"]) == (False, 1, 1)
        # The mask's own infinity stops nothing.
        changed, metrics = step(batch())
        assert (changed, metrics["skipped_steps"], metrics["skipped_in_a_row"]) == (True, 1, 0)


def test_a_batch_with_no_labels_says_so_and_is_no_failure():
    step = stepper(optax.sgd(1e-3))
    changed, metrics = step(batch(weight=0.0))
    assert (changed, metrics["unlabelled"], metrics["skipped_in_a_row"]) == (False, True, 0)
    assert not step(batch())[1]["unlabelled"]


@pytest.mark.parametrize(
    ("settings", "is_bounded"),
    [
        ({}, True),
        ({"learning_rate": 1, "weight_decay": 1, "eps": 3e-11}, True),
        ({"learning_rate": 1e-9, "eps": 3e-11, "weight_decay": 0, "b2": 0}, True),
        ({"eps": 1e-50}, False),
        ({"learning_rate": 1000}, False),
        ({"b2": 1 - 1e-9}, False),
    ],
)
def test_an_update_goes_unchecked_only_if_no_state_can_make_it_overflow(settings, is_bounded):
    options = OptimizerSection(**{"learning_rate": 1e-3} | settings)
    made = make_optimizer(options, lambda _: options.learning_rate, jnp.bfloat16, 0)(
        {"w": "matrix"}
    )
    top = np.finfo(np.float32).max
    extremes = [-top, 0, top], [-1e19, 0, 1e19], [0, 3.38e38], [0, 1e-30, 1e18]
    weights, mu, nu, g = ({"w": x.ravel().astype(np.float32)} for x in np.meshgrid(*extremes))

    @jax.jit
    def update():
        narrow = jax.tree.map(lambda x: x.astype(jnp.bfloat16), {"mu": mu, "nu": nu})
        state = optax.tree.set(made.init(weights), **narrow)
        updates, state = made.update(g, state, weights, norm=optax.tree.norm(g))
        leaves = jax.tree.leaves([optax.apply_updates(weights, updates), state])
        return jnp.array([jnp.isfinite(x).all() for x in leaves]).all()

    assert isinstance(made, Bounded) == bool(update()) == is_bounded

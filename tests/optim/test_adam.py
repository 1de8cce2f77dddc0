import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import jaxprec as jp
from support import AXIS_TYPES, BF16, F32, f64, normal, relative_error, slow_but, user_mesh

pytestmark = pytest.mark.optimized


def parameters():
    return {"w": normal(0, (16, 24)), "b": normal(1, (24,))}


def train(optimizer, params, steps=12, grad_dtype=F32):
    """Parameters and state after some steps. The state must keep its shapes and dtypes."""

    @jax.jit
    def step(params, state, t):
        grads = jax.tree.map(lambda x: jnp.sin(7 * x + t).astype(grad_dtype), parameters())
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    state = first = optimizer.init(params)
    for t in range(steps):
        params, state = step(params, state, float(t))
    chex.assert_trees_all_equal_shapes_and_dtypes(state, first)
    return params, state


def movement(params):
    return jax.tree.map(jnp.subtract, params, parameters())


def train_with_optax(optimizer):
    # optax's own transforms mix integers and floats.
    with jax.numpy_dtype_promotion("standard"):
        return train(optimizer, parameters())


def second_moments(gradients, b2, **options):
    """The mean stored second moment after each step."""
    optimizer = jp.optim.scale_by_adam(b2=b2, **options)

    def step(state, g):
        _, state = optimizer.update(g, state)
        return state, state.nu.astype(F32).mean()

    return f64(lax.scan(step, optimizer.init(gradients[0]), gradients)[1])


def exact_second_moments(gradients, b2):
    moment, means = 0.0, []
    for mean_square in np.square(f64(gradients)).mean(1):
        moment = b2 * moment + (1 - b2) * mean_square
        means.append(moment)
    return np.array(means)


@pytest.mark.parametrize(
    "options",
    [{}, {"nesterov": True}, {"b2": 0.9, "eps_root": 1e-3, "mask": {"w": True, "b": False}}],
)
def test_with_fp32_moments_it_is_optaxs_adamw(options):
    options = {"learning_rate": 1e-2, "weight_decay": 0.1} | options
    ours, _ = train(jp.optim.adamw(**options, moment_dtype=F32), parameters())
    chex.assert_trees_all_close(ours, train_with_optax(optax.adamw(**options))[0], atol=2e-6)


@pytest.mark.parametrize("grad_dtype", slow_but([F32, BF16], 1))
@pytest.mark.parametrize("rounding", ["stochastic", "nearest"])
def test_both_moments_take_four_bytes_a_parameter(rounding, grad_dtype):
    params, state = train(
        jp.optim.adamw(1e-2, rounding=rounding), parameters(), grad_dtype=grad_dtype
    )
    chex.assert_type(jax.tree.leaves(params), F32)
    chex.assert_type(jax.tree.leaves((state[0].mu, state[0].nu)), BF16)
    assert sum(x.nbytes for x in jax.tree.leaves(state) if x.ndim) == 4 * optax.tree.size(params)
    assert relative_error(movement(params), movement(train_with_optax(optax.adamw(1e-2))[0])) < 0.02


def test_the_first_moment_can_have_its_own_dtype():
    _, state = train(jp.optim.scale_by_adam(mu_dtype=F32), parameters(), steps=2)
    assert (state.mu["w"].dtype, state.nu["w"].dtype) == (F32, BF16)


@pytest.mark.parametrize("noisy", [False, True])
@pytest.mark.parametrize("b2", [0.999, 0.9999])
def test_the_second_moment_follows_fp64_rising_and_decaying(b2, noisy):
    gradients = normal(0, (6000, 1024)) if noisy else jnp.ones((6000, 1024))
    gradients = gradients.at[3000:].multiply(0.01)
    np.testing.assert_allclose(
        second_moments(gradients, b2), exact_second_moments(gradients, b2), rtol=0.02
    )


def test_nearest_rounding_stalls_as_the_original_does():
    gradients = jnp.ones((3000, 4)).at[2000:].set(0)
    assert second_moments(gradients, 0.999, rounding="nearest")[[1999, 2999]].tolist() == [
        0.25,
        0.25,
    ]
    assert second_moments(gradients, 0.95, rounding="nearest")[1999] == pytest.approx(
        0.96, abs=0.01
    )


def test_nearest_rounding_updates_from_the_unrounded_moments():
    optimizer, g = jp.optim.scale_by_adam(rounding="nearest"), normal(0, (64,))
    np.testing.assert_allclose(optimizer.update(g, optimizer.init(g))[0], np.sign(g), rtol=1e-4)


def test_a_step_far_below_bf16s_spacing_still_moves_the_weight():
    optimizer, weight = jp.optim.adamw(1e-3, weight_decay=0.0), jnp.ones(())
    update, _ = optimizer.update(jnp.ones((), BF16), optimizer.init(weight), weight)
    assert float(optax.apply_updates(weight, update)) == pytest.approx(0.999, abs=1e-5)


@pytest.mark.parametrize("dtype", [BF16, jnp.float16])
def test_narrow_parameters_are_refused_by_name(dtype):
    wide = {"layers": [{"kernel": jnp.ones(2)}], "bias": jnp.ones(2)}
    narrow = wide | {"layers": [{"kernel": jnp.ones(2, dtype)}]}
    optimizer, message = jp.optim.adamw(1e-3), f"layers/0/kernel is {jnp.dtype(dtype)}"
    with pytest.raises(TypeError, match=message):
        optimizer.init(narrow)
    with pytest.raises(TypeError, match=message):
        optimizer.update(wide, optimizer.init(wide), narrow)


def test_complex_parameters_are_refused():
    with pytest.raises(ValueError, match="phase is complex64"):
        jp.optim.adamw(1e-3).init({"phase": jnp.ones(2, jnp.complex64)})


WRAPPERS = {
    "chain": lambda lib: optax.chain(optax.clip(0.5), lib.scale_by_adam(), optax.scale(-1e-2)),
    "masked": lambda lib: optax.masked(lib.adamw(1e-2), {"w": True, "b": False}),
    "partition": lambda lib: optax.partition(
        {"a": lib.adamw(1e-2), "s": lib.scale_by_adam(b1=0.5)}, {"w": "a", "b": "s"}
    ),
    "partition with an unused label": lambda lib: optax.partition(
        {"a": lib.adamw(1e-2), "s": lib.adamw(1.0)}, {"w": "a", "b": "a"}
    ),
    "MultiSteps": lambda lib: optax.MultiSteps(lib.adamw(1e-2), 3),
    "MultiSteps of scale_by_adam": lambda lib: optax.MultiSteps(lib.scale_by_adam(), 3),
    "schedule": lambda lib: lib.adamw(optax.linear_schedule(1e-2, 0, 12)),
    "inject adamw": lambda lib: optax.inject_hyperparams(lib.adamw)(
        optax.linear_schedule(1e-2, 0, 12)
    ),
    "inject scale_by_adam": lambda lib: optax.inject_hyperparams(lib.scale_by_adam)(b2=0.99),
}


@pytest.mark.parametrize("wrap", slow_but(WRAPPERS.values(), 0), ids=WRAPPERS)
def test_it_stands_in_for_optaxs_under_optaxs_wrappers(wrap):
    (ours, state), (theirs, _) = (train_with_optax(wrap(lib)) for lib in (jp.optim, optax))
    assert any(x.dtype == BF16 for x in jax.tree.leaves(state))
    for name in ours:
        assert relative_error(movement(ours)[name], movement(theirs)[name]) < 0.02


def test_inject_hyperparams_cannot_narrow_a_beta_or_swallow_the_dtype():
    inject = functools.partial(optax.inject_hyperparams, jp.optim.adamw)
    with pytest.raises(TypeError, match="hyperparam_dtype"):
        inject(hyperparam_dtype=BF16)(1e-3).init(parameters())
    with pytest.raises(ValueError, match="static_args"):
        inject()(1e-3, moment_dtype=BF16).init(parameters())


@pytest.mark.parametrize("axis_type", AXIS_TYPES)
@pytest.mark.parametrize("spec", [P("rows", "model"), P(None, ("model", "rows"))])
def test_the_rounding_does_not_depend_on_the_sharding(axis_type, spec):
    optimizer, g = jp.optim.scale_by_adam(), normal(0, (16, 24))

    def moments(g):
        state = optimizer.init(g)
        for _ in range(3):
            _, state = jax.jit(optimizer.update)(g, state)
        return state.mu, state.nu

    with jax.set_mesh(user_mesh(axis_type)):
        sharded = moments(jax.device_put(g, spec))
    assert sharded[0].sharding.spec == spec
    chex.assert_trees_all_equal(jax.device_get(sharded), jax.device_get(moments(g)))

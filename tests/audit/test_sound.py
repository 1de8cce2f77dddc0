"""Programs with narrow floats that compensate, or whose error is small, raise no alarm."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import jaxprec as jp
from jaxprec import audit
from jaxprec.formats import FORMATS
from jaxprec.optim.rounding import round_stochastically
from support import BF16, F32
from support.training import dna_batch, make_steps, tiny_deepseek, tiny_llama, tiny_nemotron

F16, E4M3 = jnp.float16, jnp.float8_e4m3fn
KEY = np.array([0, 7], np.uint32)
SOUND = {}


def sound(*args, steps=1, by_shapes=True):
    """`by_shapes`: whether the rules pass it with nothing measured."""

    def register(program):
        SOUND[program.__name__] = program, args, steps, by_shapes
        return program

    return register


def gaussian(seed, *shape, mean=0.0, std=1.0, dtype=F32):
    return np.random.default_rng(seed).normal(mean, std, shape).astype(dtype)


X, W = gaussian(0, 32, 32), gaussian(1, 32, 32, std=0.2)
STACK = gaussian(2, 8, 32, 32, std=0.25)
SMALL = gaussian(3, 32, 32, std=1e-4, mean=3e-4)


def gradient_of(w, x=X):
    return jax.grad(lambda w: jnp.square(jnp.tanh(x.astype(BF16) @ w).astype(F32) - x).mean())(w)


def zero_state(optimizer, params):
    return jax.tree.map(
        lambda x: np.zeros(x.shape, x.dtype), jax.eval_shape(optimizer.init, params)
    )


ADAM, NARROW_MOMENT = optax.adam(1e-4), optax.adam(1e-4, mu_dtype=BF16)


@sound((W, W.astype(BF16), zero_state(ADAM, W)), steps=20)
def master_weights(state):
    master, copy, moments = state
    updates, moments = ADAM.update(gradient_of(copy).astype(F32), moments)
    return master + updates, (master + updates).astype(BF16), moments


@sound((W, zero_state(NARROW_MOMENT, W)), steps=20)
def a_narrow_first_moment(state):
    updates, moments = NARROW_MOMENT.update(
        gradient_of(state[0].astype(BF16)).astype(F32), state[1]
    )
    return state[0] + updates, moments


@sound(np.zeros((32, 32), BF16), X.astype(BF16), steps=100, by_shapes=False)
def momentum_under_a_steady_gradient(momentum, gradient):
    return 0.95 * momentum + gradient


@sound(gaussian(0, 2000, 4, mean=1, dtype=BF16))
def a_kahan_sum(terms):
    def add(state, term):
        total, lost = state
        term = term - lost
        new = total + term
        return (new, (new - total) - term), None

    return lax.scan(add, (jnp.zeros(4, BF16),) * 2, terms)[0]


@sound((X.astype(BF16), np.zeros((32, 32), BF16)), SMALL.astype(BF16), steps=30)
def a_kahan_update(state, gradient):
    w, owed = state
    owed = owed - 0.1 * gradient
    new = w + owed
    return new, owed + (w - new)


@sound((X.astype(BF16), np.zeros((32, 32), F32)), SMALL, steps=30)
def an_update_that_keeps_its_remainder(state, gradient):
    exact = state[0].astype(F32) + state[1] - 0.1 * gradient
    return (new := exact.astype(BF16)), exact - new.astype(F32)


@sound(X.astype(BF16), W.astype(BF16))
def a_blend_of_inputs(a, b):
    return 0.7 * a + 0.3 * b


@sound((X.astype(BF16), KEY), SMALL, steps=30)
def stochastic_rounding(state, gradient):
    key, own = jax.random.split(state[1])
    exact = state[0].astype(F32) * 0.999 - gradient
    return round_stochastically(exact, jax.random.bits(own, exact.shape)), key


@sound(X.astype(BF16), SMALL, KEY)
def stochastic_rounding_by_noise(w, gradient, key):
    exact = w.astype(F32) - 0.1 * gradient
    step = jnp.exp2(jnp.floor(jnp.log2(jnp.abs(exact))) - 7)
    return (exact + step * (jax.random.uniform(key, w.shape) - 0.5)).astype(BF16)


@sound(X.astype(BF16), SMALL, KEY)
def stochastic_rounding_by_choice(w, gradient, key):
    exact = w.astype(F32) - 0.1 * gradient
    near = exact.astype(BF16)
    far = jnp.nextafter(near, jnp.where(exact > near, jnp.inf, -jnp.inf).astype(BF16))
    chance = (exact - near) / (far.astype(F32) - near)
    return jnp.where(jax.random.uniform(key, w.shape) < chance, far, near)


@sound(X, W)
def a_product_of_split_floats(x, w):
    def split(x):
        return (high := x.astype(BF16)), (x - high.astype(F32)).astype(BF16)

    (a, b), (c, d) = split(x), split(w)
    return sum(jnp.dot(*pair, preferred_element_type=F32) for pair in [(a, c), (a, d), (b, c)])


def relu_network(stack, x, dtype=BF16):
    def layer(x, w):
        wide = jax.nn.relu(x @ w.astype(dtype)).astype(F32)
        return x + ((wide - wide.mean(1, keepdims=True)) / wide.std(1, keepdims=True)).astype(
            dtype
        ), None

    return lax.scan(jax.checkpoint(layer), x.astype(dtype), stack)[0].astype(F32)


@sound(STACK, X)
def a_deep_relu_network(stack, x):
    return jax.value_and_grad(lambda stack: (relu_network(stack, x) * W).sum())(stack)


@sound(STACK, X, F32(2**30))
def a_loss_scale_that_backs_off(stack, x, scale):
    gradient = jax.grad(lambda s: scale * jnp.square(relu_network(s, x, F16)).mean())(stack) / scale
    fits = jnp.isfinite(gradient).all()
    return jnp.where(fits, stack - 1e-3 * gradient, stack), jnp.where(fits, scale, scale / 2)


@sound(STACK, X * 1e-4)
def fp8_with_scales(stack, x):
    def quantized(x):
        scale = jnp.abs(x).max() / 448
        return jnp.clip(x / scale, -448, 448).astype(E4M3).astype(BF16), scale

    for w in jnp.unstack(stack):
        (a, first), (b, second) = quantized(x), quantized(w)
        x = jnp.dot(a, b, preferred_element_type=F32) * first * second
    return x


@sound(X.astype(BF16), W)
def int8_with_scales(x, w):
    scale = jnp.abs(x).max(1, keepdims=True) / 127
    codes = jnp.clip(jnp.round(x / scale), -127, 127).astype(jnp.int8)
    return codes, (codes.astype(BF16) * scale) @ w.astype(BF16)


@sound(X, STACK, np.zeros(32, F32))
def masked_attention_with_a_keys_bias(x, stack, bias):
    def loss(stack, bias):
        q, k, v = x.astype(BF16) @ stack[:3].astype(BF16)
        scores = q @ (k + bias.astype(BF16)).T / 6 + jnp.triu(jnp.full((32, 32), -1e4, BF16), 1)
        weights = jax.nn.softmax(jnp.where(jnp.arange(32) < 30, scores.astype(F32), -jnp.inf))
        return jnp.square((weights.astype(BF16) @ v).astype(F32) - x).mean()

    gradients = jax.grad(loss, (0, 1))(stack, bias)
    return gradients, ADAM.update(gradients, ADAM.init(gradients))[0]


@sound(X * 30)
def a_sharp_softmax_in_fp16(logits):
    return jax.nn.softmax(logits).astype(F16)


@sound(gaussian(0, 512, 32), STACK)
def a_wide_router_behind_a_narrow_layer(x, stack):
    x = x.astype(BF16) @ stack[0].astype(BF16)
    chosen = lax.top_k(x.astype(F32) @ stack[1, :, :8], 2)[1]
    return jnp.einsum("td,tkde->te", x, stack.astype(BF16)[chosen])


@sound(X.astype(BF16), W.astype(BF16))
def a_small_residual_branch(x, w):
    return x + jax.nn.gelu(x @ (w / 8)) @ (w / 4)


@sound(X.astype(BF16), STACK)
def a_huge_activation_that_a_later_layer_takes_off(x, stack):
    ones, first = jnp.ones((32, 1), BF16), (jnp.arange(32) == 0).astype(BF16)[None]
    x = x + (jnp.sign(jnp.abs(x)) @ ones * 4) @ first
    x = x + (jnp.sign(jnp.abs(x) + 1) @ ones * -4) @ first
    wide = x.astype(F32)
    return jnp.tanh(wide * lax.rsqrt(jnp.square(wide).mean(1, keepdims=True)) @ stack[0]).mean()


@sound(X.astype(BF16), KEY)
def dropout(x, key):
    kept = jax.random.uniform(key, x.shape, BF16) > 0.1
    return jnp.where(kept, x, 0)


@sound(X.astype(BF16), by_shapes=False)
def short_sums(x):
    total = lax.scan(lambda total, row: (total + row, None), x[0], x[1:5])[0]
    return total, jnp.cumsum(x[:4], 0), x.sum(), x[:, :8].astype(E4M3), lax.top_k(x, 4)[1]


@sound(STACK[0].astype(BF16))
def newton_schulz(g):
    x = g / 16
    for _ in range(5):
        a = x @ x.T
        x = 3.4445 * x + (-4.775 * a + 2.0315 * a @ a) @ x
    return x


@pytest.mark.parametrize("name", SOUND)
def test_a_sound_program_has_no_finding(name):
    program, args, steps, by_shapes = SOUND[name]
    report = audit.check(program, *args, steps=steps)
    assert not report.findings, report
    assert report.errors
    assert bool(report.harmless) != by_shapes, report


@pytest.mark.whole_steps
@pytest.mark.exhaustive
@pytest.mark.parametrize("policy", ["fp32", "bf16", *FORMATS])
@pytest.mark.parametrize("model", [tiny_llama, tiny_deepseek, tiny_nemotron])
def test_our_own_training_step_has_no_finding_and_its_loss_is_the_measured_one(model, policy):
    model = model(policy)
    dtype = "float32" if policy == "fp32" else "bfloat16"
    steps = make_steps(model, dtype, optimizer=jp.optim.adamw(1e-3), fsdp=2, microbatches=2)
    report = audit.check(steps.train, steps.start(model), steps.place(dna_batch(0)), steps=2)
    assert (report.findings, report.harmless) == ((), ()), report
    assert (report.errors["result/1/loss"] > 0) == (policy != "fp32"), report
    assert report.errors["result/1/loss"] < 0.02


@pytest.mark.slow
@pytest.mark.whole_steps
def test_our_own_step_in_bf16_on_two_devices_has_no_finding():
    steps = make_steps(
        tiny_llama("bf16", num_layers=1), "bfloat16", optimizer=jp.optim.adamw(1e-3), fsdp=2
    )

    def filled(path, x):
        is_weight = path[0].name == "params"
        return gaussian(
            x.size, *x.shape, mean=(x.ndim == 1) * is_weight, std=0.1 * is_weight, dtype=x.dtype
        )

    report = audit.check(
        steps.train, jax.tree.map_with_path(filled, steps.abstract_state), dna_batch(0)
    )
    assert (report.findings, report.harmless) == ((), ()), report
    assert 0 < report.errors["result/1/loss"] < 0.01

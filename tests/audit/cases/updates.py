"""Optimizers, and other state that is carried from step to step."""

import jax
import jax.numpy as jnp
import numpy as np
from audit.cases.case import BF16, F16, F32, Pair, normal, reported_in, uniform
from jax import lax


@reported_in("https://github.com/d8ahazard/sd_dreambooth_extension/pull/1417")
def average_of_weights_never_moves():
    def bug(average, weights):
        gap = weights - average
        return average + 0.001 * gap  # born

    def twin(average, weights):
        gap = weights.astype(F32) - average
        return average + 0.001 * gap

    average, weights = normal(64, BF16, 0.2, 1), normal(64, BF16, 0.2, 1, seed=1)
    return Pair(
        bug,
        twin,
        lambda a, w: 0.999 * a + 0.001 * w,
        (average, weights),
        (average.astype(F32), weights),
        steps=20,
        is_update=True,
    )


@reported_in("https://github.com/google-deepmind/optax/pull/1755")
def adams_epsilon_is_zero_in_fp16():
    def bug(first, second):
        denominator = jnp.sqrt(second) + 1e-8  # born
        direction = first / denominator
        return -0.01 * direction

    def twin(first, second):
        denominator = jnp.sqrt(second.astype(F32)) + 1e-8
        direction = (first / denominator).astype(F16)
        return -0.01 * direction

    is_used = (np.arange(64) % 4 > 0).astype(F16)
    moments = normal(64, F16, 0.1) * is_used, uniform(64, F16, 0.005, 0.02) * is_used
    return Pair(bug, twin, lambda m, v: -0.01 * m / (np.sqrt(v) + 1e-8), moments)


@reported_in("https://github.com/tenstorrent/tt-metal/issues/55935")
def beta2_takes_the_gradients_dtype():
    def bug(second, gradient, beta2):
        beta2 = beta2.astype(gradient.dtype)  # born
        squares = jnp.square(gradient.astype(F32))
        return beta2 * second + (1 - beta2) * squares

    def twin(second, gradient, beta2):
        squares = jnp.square(gradient.astype(F32))
        return beta2 * second + (1 - beta2) * squares

    args = uniform(64, F32, 0.1, 0.2), normal(64, BF16), np.float32(0.999)
    return Pair(bug, twin, lambda v, g, b: b * v + (1 - b) * g**2, args, steps=10, is_update=True)


@reported_in("https://github.com/whitecircle/halo/pull/30")
def second_moment_never_decays():
    def decayed(second, gradient):
        return 0.999 * second.astype(F32) + 0.001 * jnp.square(gradient.astype(F32))

    def bug(state, gradient):
        second, step = state
        wide = decayed(second, gradient)
        return wide.astype(BF16), step + 1  # born

    def twin(state, gradient):
        second, step = state
        bits = lax.bitcast_convert_type(decayed(second, gradient), jnp.uint32)
        noise = jax.random.bits(jax.random.key(step), bits.shape, jnp.uint32) >> 16
        rounded = lax.bitcast_convert_type((bits + noise) >> 16 << 16, F32)
        return rounded.astype(BF16), step + 1

    return Pair(
        bug,
        twin,
        lambda state, g: (0.999 * state[0] + 0.001 * g**2, state[1]),
        ((uniform(2048, BF16, 1, 2), np.int32(0)), normal(2048, BF16, 0.1)),
        steps=30,
        is_update=True,
        read=lambda state: state[0].mean(),
    )


@reported_in("https://github.com/pytorch/torchdistx/pull/52")
def small_updates_of_bf16_weights_are_lost():
    def bug(weights, gradient):
        update = -1e-3 * gradient
        return weights + update  # born

    def twin(state, gradient):
        weights, carried = state
        update = carried - 1e-3 * gradient
        new = weights + update
        return new, update - (new - weights)

    weights, gradient = normal(64, BF16), normal(64, BF16, seed=1)
    return Pair(
        bug,
        twin,
        lambda w, g: w - 1e-3 * g,
        (weights, gradient),
        ((weights, np.zeros(64, BF16)), gradient),
        steps=20,
        is_update=True,
        read=lambda state: sum(jax.tree.leaves(state)),
    )


@reported_in("https://github.com/NVIDIA/Megatron-LM/issues/1482")
def routers_bias_stops_at_a_half():
    def bug(bias, load):
        direction = jnp.sign(load.astype(F32).mean() - load.astype(F32))
        change = (1e-3 * direction).astype(bias.dtype)
        return bias + change  # born

    def twin(bias, load):
        direction = jnp.sign(load.astype(F32).mean() - load.astype(F32))
        return bias + 1e-3 * direction

    bias, load = uniform(16, BF16, 0.5, 0.9), uniform(16, BF16, seed=1)
    return Pair(
        bug,
        twin,
        lambda b, load: b + 1e-3 * np.sign(load.mean() - load),
        (bias, load),
        (bias.astype(F32), load),
        steps=20,
        is_update=True,
    )


@reported_in("https://github.com/milankl/ShallowWaters.jl/issues/181")
def euler_steps_are_too_small_for_fp16():
    def bug(height, forcing):
        def step(state):
            n, u = state
            tendency = 1e-4 * (forcing - u)
            return n + 1, u + tendency  # born

        return lax.while_loop(lambda state: state[0] < 400, step, (0, height))[1]

    def twin(height, forcing):
        def step(state):
            n, u, lost = state
            tendency = 1e-4 * (forcing - u) + lost
            new = u + tendency
            return n + 1, new, tendency - (new - u)

        start = 0, height, jnp.zeros_like(height)
        return lax.while_loop(lambda state: state[0] < 400, step, start)[1]

    args = uniform(16, F16, 1, 1.8), uniform(16, F16, 3, 4, seed=1)
    return Pair(bug, twin, lambda u, f: f + (u - f) * (1 - 1e-4) ** 400, args, is_update=True)


@reported_in("https://github.com/meta-pytorch/torchtune/issues/1101")
def merging_rounds_an_adapter_away():
    def bug(kernel, down, up):
        delta = down @ up
        return kernel + delta  # born

    def twin(kernel, down, up):
        delta = down @ up
        return kernel.astype(F32) + delta.astype(F32)

    args = normal((16, 16), BF16, 0.05), *(normal(s, BF16, 0.006) for s in [(16, 2), (2, 16)])
    return Pair(bug, twin, lambda w, a, b: w + a @ b, args, is_update=True)


@reported_in("https://github.com/tracel-ai/burn/issues/5699")
def clipping_zeroes_a_large_gradient():
    def bug(gradient):
        squares = gradient * gradient  # born
        norm = jnp.sqrt(squares.astype(F32).sum())
        return lax.cond(norm > 1, lambda: (gradient / norm).astype(F16), lambda: gradient)

    def twin(gradient):
        norm = jnp.sqrt(jnp.square(gradient.astype(F32)).sum())
        return lax.cond(norm > 1, lambda: (gradient / norm).astype(F16), lambda: gradient)

    return Pair(bug, twin, lambda g: g / np.linalg.norm(g), (normal(64, F16, 200),))


@reported_in("https://github.com/unslothai/unsloth-zoo/pull/1261")
def clipping_factor_underflows():
    def bug(gradient, limit):
        factor = jnp.minimum(limit / jnp.linalg.norm(gradient.astype(F32)), 1)
        narrow = factor.astype(gradient.dtype)  # born
        return gradient * narrow

    def twin(gradient, limit):
        factor = jnp.minimum(limit / jnp.linalg.norm(gradient.astype(F32)), 1)
        return (gradient.astype(F32) * factor).astype(gradient.dtype)

    args = uniform(1024, F16, 1e4, 3e4), np.float32(0.01)
    return Pair(bug, twin, lambda g, limit: g * limit / np.linalg.norm(g), args)


@reported_in("https://github.com/onnx/onnx/pull/3415")
def running_mean_sticks():
    def bug(mean, x, is_training):
        def update():
            of_batch = x.astype(F32).mean(0)
            blend = 0.99 * mean.astype(F32) + 0.01 * of_batch
            return blend.astype(mean.dtype)  # born

        return lax.cond(is_training, update, lambda: mean)

    def twin(mean, x, is_training):
        return lax.cond(
            is_training, lambda: 0.99 * mean + 0.01 * x.astype(F32).mean(0), lambda: mean
        )

    mean, x = uniform(8, BF16, 4.5, 5.5), normal((32, 8), BF16, 1, 5.8, seed=1)
    return Pair(
        bug,
        twin,
        lambda mean, x, _: 0.99 * mean + 0.01 * x.mean(0),
        (mean, x, np.True_),
        (mean.astype(F32), x, np.True_),
        steps=20,
        is_update=True,
    )


@reported_in("https://github.com/ROCm/aiter/issues/5151")
def truncation_shrinks_the_residual_stream():
    def bug(stream, branches):
        def layer(stream, branch):
            total = stream.astype(F32) + branch.astype(F32)
            upper = (lax.bitcast_convert_type(total, jnp.uint32) >> 16).astype(jnp.uint16)  # born
            return lax.bitcast_convert_type(upper, BF16), None  # born

        return lax.scan(layer, stream, branches)[0]

    def twin(stream, branches):
        def layer(stream, branch):
            total = stream.astype(F32) + branch.astype(F32)
            return total.astype(BF16), None

        return lax.scan(layer, stream, branches)[0]

    args = normal(64, BF16, 30), normal((72, 64), BF16, seed=1)
    return Pair(bug, twin, lambda stream, branches: stream + branches.sum(0), args)

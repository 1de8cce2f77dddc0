"""A recipe's optimizer: clipping, then AdamW on a schedule."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.typing import DTypeLike

from jaxprec import optim
from jaxprec.train.schema import OptimizerSection
from jaxprec.train.state import tree_path


class TakesNorm(optax.GradientTransformationExtraArgs):
    """Its `update` takes the gradients' `norm`, which a step finds with a single collective."""


def make_schedule(options: OptimizerSection, steps: int) -> optax.Schedule:
    """Linear from 0, flat at the peak, down to the final rate, and flat again."""
    peak, final = options.learning_rate, options.final_learning_rate
    decay_start = options.warmup_steps + options.stable_steps
    decay_steps = options.decay_steps or max(steps - decay_start, 1)
    decay = optax.linear_schedule(peak, final, decay_steps)
    if options.decay == "cosine":
        decay = optax.cosine_decay_schedule(peak, decay_steps, final / peak)
    warmup = optax.linear_schedule(0.0, peak, max(options.warmup_steps, 1))
    parts = [warmup, optax.constant_schedule(peak), decay]
    schedule = optax.join_schedules(parts, [options.warmup_steps, decay_start])
    return lambda count: schedule(jnp.asarray(count, jnp.float32))


def decay_mask(options: OptimizerSection, params: Any) -> Any:
    def decays(path: jax.tree_util.KeyPath, leaf: jax.Array) -> bool:
        name = "/".join(tree_path(path))
        is_vector = leaf.ndim < 2 or name.endswith("bias")
        excluded = any(part in name for part in options.no_decay)
        return not excluded and (options.decay_vectors or not is_vector)

    return jax.tree.map_with_path(decays, params)


def make_optimizer(
    options: OptimizerSection, schedule: optax.Schedule, moment_dtype: DTypeLike, seed: int
) -> optax.GradientTransformation:
    adamw = optim.adamw(
        schedule,
        options.b1,
        options.b2,
        options.eps,
        weight_decay=options.weight_decay,
        mask=functools.partial(decay_mask, options),
        moment_dtype=moment_dtype,
        rounding=options.rounding,
        seed=seed,
    )

    def clip(gradients: Any, state: Any, params: Any, *, norm: jax.Array) -> tuple[Any, Any]:
        if options.clip_norm is None:
            return gradients, state
        return optax.tree.scale(jnp.minimum(1, options.clip_norm / norm), gradients), state

    clipping = optax.GradientTransformationExtraArgs(optax.init_empty_state, clip)
    return TakesNorm(*optax.chain(clipping, adamw))

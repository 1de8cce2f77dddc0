"""The devices that a recipe runs on: simulated ones on request, and no CPU by accident."""

import jax

from jaxprec.errors import TrainingError
from jaxprec.hardware import startup
from jaxprec.recipe.schema import Recipe
from jaxprec.stderr import say

_MOST_TOKENS_ON_A_CPU = 2**17


def use_cpu_devices(at_least: int | None) -> None:
    """Keeps this process off the GPU. Call it before JAX has started its devices."""
    jax.config.update("jax_platforms", "cpu")
    if at_least and jax.config.jax_num_cpu_devices < at_least:
        jax.config.update("jax_num_cpu_devices", at_least)


def check_devices(recipe: Recipe) -> None:
    """Stop if JAX has fallen back to the CPU, unless recipe and machine are meant for it."""
    if (cause := startup.start_devices()) is None:
        return
    sign = _sign_of_gpus(recipe)
    if startup.has_gpu() and startup.has_cuda_plugin():
        sign = sign or "this machine has one, and JAX's plugin for it"
    if sign:
        raise TrainingError(
            f"This run is meant for a GPU ({sign}), but JAX has only the CPU: {cause}. Fix that; "
            "or, to train on the CPU, add --cpu-devices N or set JAX_PLATFORMS=cpu."
        )
    if startup.has_gpu() or startup.has_cuda_plugin():
        say(f"training on the CPU: {cause}")


def _sign_of_gpus(recipe: Recipe) -> str | None:
    given, default = recipe.model_fields_set, Recipe.model_fields["hardware"].default
    # The recipe that a run stores spells out every default, so there the default says nothing.
    is_stored = given >= {"seed", "benchmark", "task", "kernels", "runtime"}
    if recipe.hardware != default or ("hardware" in given and not is_stored):
        return f"its hardware is {recipe.hardware}"
    if recipe.runtime.environment:
        return f"it sets {next(iter(recipe.runtime.environment))}"
    tokens = recipe.tokens_per_step or 0
    return f"a step has {tokens:,} tokens" if tokens > _MOST_TOKENS_ON_A_CPU else None

"""`jaxprec audit`."""

import inspect
import re
from collections.abc import Callable
from typing import Any

import click

from jaxprec.errors import InputError, suggest

_SHORT_DTYPES = {"f32": "float32", "f16": "float16", "bf16": "bfloat16", "i32": "int32"}


@click.command()
@click.argument("target")
@click.argument("overrides", nargs=-1, metavar="[KEY=VALUE]...")
@click.option("--input", "inputs", multiple=True, metavar="bf16[8,64]", help="The next argument.")
@click.option("--waive", multiple=True, metavar="RULE[@PLACE]=REASON", help="Accept a finding.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def audit(
    target: str,
    overrides: tuple[str, ...],
    inputs: tuple[str, ...],
    waive: tuple[str, ...],
    as_json: bool,
) -> None:
    """Find precision bugs in TARGET: a recipe, or file.py:function. Exits with 1 if there are any.

    A function is traced with the shapes of --input. One that takes no arguments may instead return
    `(fn, *args)`; if those are real arrays, the error against FP32 is measured too.
    """
    waivers = {key: reason for key, _, reason in (text.partition("=") for text in waive)}
    if re.fullmatch(r"(.+\.py|[\w.]+):\w+", target):
        if overrides:
            raise InputError(f"Only a recipe takes {overrides[0]!r}. For an argument, use --input.")
        report = _audit_function(target, inputs, waivers)
    elif inputs or target.endswith(".py"):
        raise InputError(f"Name the function to audit, as in file.py:loss, not {target!r}.")
    else:
        report = _audit_recipe(target, overrides, waivers)
    click.echo(report.to_json() if as_json else str(report))
    raise SystemExit(1 if report.findings else 0)


def _audit_function(target: str, inputs: tuple[str, ...], waive: dict[str, str]) -> Any:
    from jaxprec.audit import check
    from jaxprec.recipe.own_code import import_source

    source, _, name = target.rpartition(":")
    found = {k: x for k, x in vars(import_source("The target", source)).items() if callable(x)}
    if name not in found:
        raise InputError(f"{source} has no function {name!r}. {suggest(name, found)}")
    fn: Callable = found[name]
    if inputs:
        return check(fn, *map(_shape, inputs), waive=waive)
    try:
        inspect.signature(fn).bind()
    except TypeError as error:
        raise InputError(
            f"{name} cannot be called as it is: {error}. Give each argument's shape, as in "
            "--input 'bf16[8,64]', or name a function that returns (fn, *args)."
        ) from None
    made = fn()
    is_pair = isinstance(made, tuple) and made and callable(made[0])
    return check(*(made if is_pair else (fn,)), waive=waive)


def _shape(text: str) -> Any:
    import jax
    import jax.numpy as jnp

    try:
        dtype, dims = re.fullmatch(r"(\w+)\[([\d, ]*)\]", text.strip()).groups()  # type: ignore[union-attr]
        shape = [int(size) for size in dims.split(",") if size.strip()]
        return jax.ShapeDtypeStruct(shape, jnp.dtype(_SHORT_DTYPES.get(dtype, dtype)))
    except (AttributeError, TypeError, ValueError):
        raise InputError(
            f"--input is a dtype and a shape, such as bf16[8,64] or int32[], not {text!r}."
        ) from None


def _audit_recipe(name: str, overrides: tuple[str, ...], waive: dict[str, str]) -> Any:
    import jax

    from jaxprec.audit.recipe import check_recipe, count_devices_for
    from jaxprec.recipe.load import load_recipe

    recipe = load_recipe(name, overrides)
    jax.config.update("jax_platforms", "cpu")
    if jax.config.jax_num_cpu_devices < (count := count_devices_for(recipe)):
        jax.config.update("jax_num_cpu_devices", count)
    return check_recipe(recipe, waive)

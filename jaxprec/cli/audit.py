"""`jaxprec audit`."""

import re
from typing import Any

import click

from jaxprec.errors import InputError

_SHORT_DTYPES = {"f32": "float32", "f16": "float16", "bf16": "bfloat16", "i32": "int32"}


@click.command()
@click.argument("target")
@click.argument("overrides", nargs=-1, metavar="[KEY=VALUE]...")
@click.option("--input", "inputs", multiple=True, metavar="bf16[8,64]", help="The next argument.")
@click.option("--steps", type=click.IntRange(1), default=1, help="Calls to follow state over.")
@click.option("--waive", multiple=True, metavar="RULE[@PLACE]=REASON", help="Accept a finding.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def audit(
    target: str,
    overrides: tuple[str, ...],
    inputs: tuple[str, ...],
    steps: int,
    waive: tuple[str, ...],
    as_json: bool,
) -> None:
    """Find precision bugs in TARGET: a recipe, or file.py:function. Exits with 1 if there are any.

    A function is traced with the shapes of --input. One that takes no arguments may instead return
    `(fn, *args)`; if those are real arrays, it is also run beside its FP32 twin.
    """
    waivers = {key: reason for key, _, reason in (text.partition("=") for text in waive)}
    if re.fullmatch(r"(.+\.py|[\w.]+):\w+", target):
        if overrides:
            raise InputError(f"Only a recipe takes {overrides[0]!r}. For an argument, use --input.")
        from jaxprec.audit.function import check_function

        report = check_function(target, [*map(_shape, inputs)], waivers, steps)
    elif inputs or target.endswith(".py"):
        raise InputError(f"Name the function to audit, as in file.py:loss, not {target!r}.")
    elif steps > 1:
        raise InputError("--steps is for a function with real arrays. A recipe is only traced.")
    else:
        from jaxprec.audit.recipe import check_recipe
        from jaxprec.recipe.load import load_recipe

        report = check_recipe(load_recipe(target, overrides), waivers)
    click.echo(report.to_json() if as_json else str(report))
    raise SystemExit(1 if report.findings else 0)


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

"""Finding the dense layers that are routers, by what their results feed."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import jax.numpy as jnp

from jaxprec.convert.autocast import Site
from jaxprec.convert.autocast.plan import Plan
from jaxprec.convert.autocast.primitives import SELECTIONS
from jaxprec.matmul import Native
from jaxprec.matmul.format import standing_in
from jaxprec.programs.compiler import equations
from jaxprec.programs.marked import marking


@contextlib.contextmanager
def plain_matmuls() -> Iterator[None]:
    """A quantizer or a GPU's kernel would hide a layer's product."""
    with standing_in(Native(jnp.dtype(jnp.bfloat16))), marking(False):
        yield


def may_route(program: Any) -> bool:
    return any(equation.primitive.name in SELECTIONS for equation in equations(program))


def find_routers(program: Any, weights: Mapping[int, str]) -> list[Site]:
    """In a program traced with `plain_matmuls`. `weights` names its inputs by their positions."""
    plan = Plan(program, weights, lambda sites: lambda site: None, lambda scope: False)
    return [site for site in plan.sites if site.kind == "router"]

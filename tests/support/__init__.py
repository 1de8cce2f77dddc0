"""Helpers that several test files share."""

import importlib.util
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import HealthCheck, settings
from jax.sharding import AxisType

from jaxprec.programs.compiler import equations as equations

ROOT = Path(__file__).parents[2]
GOLDEN = ROOT / "tests" / "golden"
BF16, F32 = jnp.bfloat16, jnp.float32
MATRIX_PRODUCT = (((1,), (0,)), ((), ()))
AXIS_TYPES = [AxisType.Auto, AxisType.Explicit]


def require(request, module, extra):
    """Skip a test that needs an extra which is absent, or fail it under `--require`."""
    if importlib.util.find_spec(module) is None:
        give_up = pytest.fail if extra in request.config.getoption("--require") else pytest.skip
        give_up(f"{module} is not installed; it comes with the `{extra}` extra")


def seeded(examples):
    return settings(
        max_examples=examples,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )


def normal(seed, shape, dtype=F32):
    return jnp.asarray(np.random.default_rng(seed).normal(size=shape).astype(dtype))


def f64(x):
    return np.asarray(x).astype(np.float64)


def raw_bytes(x):
    return np.asarray(x).view(np.uint8)


def relative_error(actual, expected):
    """Of whole pytrees, in the Euclidean norm."""
    a, b = (
        np.concatenate([f64(x).ravel() for x in jax.tree.leaves(t)]) for t in (actual, expected)
    )
    return np.linalg.norm(a - b) / np.linalg.norm(b)


def assert_within_bf16_step(actual, expected):
    np.testing.assert_allclose(f64(actual), f64(expected), rtol=2**-7, atol=0)


def with_gradients(fn, *args, cotangent):
    """`fn`'s result and its gradient for each argument, in one compiled call."""

    def run(cotangent, *args):
        y, pullback = jax.vjp(fn, *args)
        return y, *pullback(cotangent)

    return jax.jit(run)(cotangent, *args)


def user_mesh(axis_type):
    return jax.make_mesh((4, 2), ("rows", "model"), axis_types=(axis_type,) * 2)


def exhaustive(*case):
    """A case for `parametrize` that runs only with `--exhaustive`."""
    return pytest.param(*case, marks=pytest.mark.exhaustive)


def slow_but(cases, *quick):
    """`cases` for `parametrize`. Only those at the indices `quick` run without `--slow`."""
    return [
        pytest.param(
            *(case if type(case) is tuple else [case]),
            marks=[] if at in quick else pytest.mark.slow,
        )
        for at, case in enumerate(cases)
    ]

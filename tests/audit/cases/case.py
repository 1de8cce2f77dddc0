"""A precision bug from a public report, its sound twin, and how far each is from FP64.

The programs are our own, and the cases are model-labelled. A comment `# born` marks each line where
a bug's error is born. In a gradient that JAX derives, that is the forward line.
"""

import dataclasses
import inspect
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

BF16, F16, F32 = jnp.bfloat16, jnp.float16, jnp.float32
E4M3, E5M2 = jnp.float8_e4m3fn, jnp.float8_e5m2


@dataclasses.dataclass
class Pair:
    """Attributes:

    exact: The same mathematics in NumPy, for `args` in FP64.
    twin_args: If the fix stores something wider. They hold the same values.
    steps: Calls, each of which gets the last one's result as its first argument.
    is_update: The result is judged by how it differs from the first argument.
    is_discrete: The error is the share of elements that differ, not a relative norm.
    read: What is judged of a result.
    """

    bug: Callable
    twin: Callable
    exact: Callable
    args: tuple
    twin_args: tuple | None = None
    steps: int = 1
    is_update: bool = False
    is_discrete: bool = False
    read: Callable = lambda result: jax.tree.leaves(result)[0]

    def arguments(self, fn):
        return jax.device_put(self.twin_args if fn is self.twin and self.twin_args else self.args)

    def error(self, fn):
        """With every rounding that the program asks for, which XLA is otherwise free to skip."""
        as_written = jax.jit(fn, compiler_options={"xla_allow_excess_precision": False})
        actual = self._judged(as_written, self.arguments(fn))
        expected = self._judged(self.exact, _in_fp64(self.args))
        assert np.isfinite(expected).all()
        assert actual.shape == expected.shape
        if self.is_discrete:
            return np.mean(actual != expected)
        error = np.linalg.norm(actual - expected) / np.linalg.norm(expected)
        return error if np.isfinite(error) else np.inf

    def _judged(self, fn, args):
        state, *rest = args
        for _ in range(self.steps):
            state = fn(state, *rest)
        before = self.read(_in_fp64(args[0])) if self.is_update else 0
        return np.asarray(self.read(_in_fp64(state)) - before)


@dataclasses.dataclass(frozen=True)
class Case:
    report: str
    make: Callable[[], Pair]

    @property
    def name(self):
        return self.make.__name__

    @property
    def born(self):
        """Each marked line, as a file and a number."""
        lines, first = inspect.getsourcelines(self.make)
        numbers = [at for at, line in enumerate(lines, first) if line.rstrip().endswith("# born")]
        return {(inspect.getfile(self.make), number) for number in numbers}


def reported_in(address):
    return lambda make: Case(address, make)


def _in_fp64(tree):
    def widen(x):
        x = np.asarray(x)
        return x.astype(np.float64) if jnp.issubdtype(x.dtype, jnp.floating) else x

    return jax.tree.map(widen, tree)


def normal(shape, dtype, scale=1.0, mean=0.0, seed=0):
    return (mean + scale * np.random.default_rng(seed).normal(size=shape)).astype(dtype)


def uniform(shape, dtype, low=0.0, high=1.0, seed=0):
    return np.random.default_rng(seed).uniform(low, high, shape).astype(dtype)

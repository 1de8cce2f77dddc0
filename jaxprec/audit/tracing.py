"""A user's function and arguments as a program of arrays."""

import textwrap
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from flax import nnx

from jaxprec.audit.jax_hooks import tracing_in_detail
from jaxprec.audit.module_scopes import naming_nnx_modules
from jaxprec.audit.sites import Frame, Site, call_the_program
from jaxprec.errors import InputError


class Traced:
    """Arrays and shapes among the arguments are the inputs. All else is held fixed.

    Attributes:
      output_names: The function's results, and then what it changed in place, as NNX code does.
      arguments, results: Every leaf by name, with None for a result that is an array.
    """

    def __init__(self, fn: Callable, args: Sequence[Any]):
        if not callable(fn):
            raise InputError(f"The audit takes a function and its arguments, not {fn!r:.80}.")
        self._fn = fn
        leaves, self._structure = jax.tree.flatten_with_path(tuple(args))
        self._leaves = [leaf for _, leaf in leaves]
        self._places = [at for at, leaf in enumerate(self._leaves) if _is_array(leaf)]
        self.inputs = [self._leaves[at] for at in self._places]
        self.input_names = [_name("args", leaves[at][0]) for at in self._places]
        self.arguments = {_name("args", path): leaf for path, leaf in leaves}
        self.output_names: list[str] = []
        try:
            with naming_nnx_modules(), tracing_in_detail():
                self.stage = self.trace()
                self.program = program_of(self.stage)
        except Exception as error:
            raise InputError(_explain(fn, error)) from error

    def trace(self) -> jax.stages.Traced:
        return jax.jit(lambda *inputs: self._call(inputs)).trace(*self.inputs)

    @property
    def is_concrete(self) -> bool:
        return not any(isinstance(x, jax.ShapeDtypeStruct | jax.core.Tracer) for x in self.inputs)

    def finish(self, outputs: Sequence[Any], args: Sequence[Any]) -> Any:
        """From the outputs, changes `args` as the function would, and gives its result."""
        named = dict(zip(self.output_names, outputs, strict=True))
        variables = jax.tree.leaves_with_path(tuple(args), lambda x: isinstance(x, nnx.Variable))
        for path, x in variables:
            if isinstance(x, nnx.Variable) and _name("args", path) in named:
                x.set_raw_value(named[_name("args", path)])
        leaves = [named.get(name, fixed) for name, fixed in self.results.items()]
        return jax.tree.unflatten(self._result_structure, leaves)

    def _call(self, inputs: Sequence[Any]) -> list[Any]:
        leaves = list(self._leaves)
        for at, value in zip(self._places, inputs, strict=True):
            leaves[at] = value
        args = jax.tree.unflatten(self._structure, leaves)
        results, self._result_structure = jax.tree.flatten_with_path(
            call_the_program(self._fn, args)
        )
        self.results = {_name("result", path): None if _is_array(x) else x for path, x in results}
        outputs = {_name("result", path): x for path, x in results if _is_array(x)}
        before = {id(leaf) for leaf in leaves}
        for path, x in jax.tree.leaves_with_path(args):
            if _is_array(x) and id(x) not in before:
                outputs[_name("args", path)] = x
        self.output_names = list(outputs)
        return list(outputs.values())


def program_of(stage: jax.stages.Traced) -> Any:
    """Its jaxpr, with JAX's high-level primitives written out."""
    return stage.lojax.jaxpr if getattr(stage.jaxpr, "is_high", False) else stage.jaxpr


def _is_array(x: Any) -> bool:
    return isinstance(x, jax.Array | np.ndarray | np.generic | jax.ShapeDtypeStruct)


def _name(root: str, path: Any) -> str:
    name = f"{root}/{jax.tree_util.keystr(path, simple=True, separator='/')}"
    return name.removesuffix("/").removesuffix("/value")


def _explain(fn: Callable, error: Exception) -> str:
    steps = traceback.walk_tb(error.__traceback__)
    frames = [Frame(f.f_code.co_filename, line, f.f_code.co_name) for f, line in steps]
    place = Site(frames[::-1]).users
    where = f" at {place.file}:{place.line}" if place.line else ""
    fix = "It must run under jax.jit with these arguments."
    if isinstance(error, jax.errors.JAXTypeError | jax.errors.JAXIndexError):
        fix += " Python cannot read an array's value there: pass a plain number, or use jnp.where."
    reason = textwrap.shorten(str(error), 300).rstrip(". ")
    name = getattr(getattr(fn, "func", fn), "__name__", type(fn).__name__)
    return f"{name} cannot be traced: {type(error).__name__}{where}: {reason}. {fix}"

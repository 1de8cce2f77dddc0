"""The matmuls and convolutions of a traced program, read without any of jaxprec's analysis."""

from typing import Any, NamedTuple
from unittest import mock

import jax
from jax.extend import core

import jaxprec as jp
from jaxprec.formats.fp8.xla import Xla


class Matmul(NamedTuple):
    equation: Any
    weight: str | None
    """The path of the weight that one operand derives from alone."""
    precision: str
    """The operands' dtype. Any two 8-bit floats are "fp8"."""

    @property
    def is_convolution(self):
        return self.equation.primitive.name == "conv_general_dilated"


# A value is the set of the weights that it derives from alone, or else:
_ACTIVATION, _CONSTANT = None, frozenset()


def matmuls(fn, weights, *others):
    """As a GPU would run them: a CPU holds FP8 in BF16, and may widen BF16 in a branch."""
    with mock.patch.object(Xla, "obstacle", return_value=None), jp.fp8.use_backend("xla"):
        return matmuls_of(jax.make_jaxpr(lambda *args: fn(*args))(weights, *others), weights)


def matmuls_of(program, weights):
    paths = (path for path, _ in jax.tree.leaves_with_path(weights))
    names = (jax.tree_util.keystr(path, simple=True, separator="/") for path in paths)
    inputs = [frozenset([name.removesuffix("/value")]) for name in names]
    found = []
    _walk(program, inputs + [_ACTIVATION] * (len(program.in_avals) - len(inputs)), found)
    return found


def precisions(found):
    """For each weight, those of its matmuls."""
    weights = {x.weight for x in found} - {None}
    return {name: {x.precision for x in found if x.weight == name} for name in weights}


def _walk(program, inputs, found):
    jaxpr = getattr(program, "jaxpr", program)
    known = dict(zip(jaxpr.invars, inputs, strict=True))

    def read(x):
        # An array that the function closes over is its data.
        closed_over = _ACTIVATION if getattr(x.aval, "ndim", 0) else _CONSTANT
        return closed_over if isinstance(x, core.Literal) else known.get(x, closed_over)

    for equation in jaxpr.eqns:
        operands, name = [*map(read, equation.invars)], equation.primitive.name
        bodies = [*core.jaxprs_in_params(equation.params)]
        if name in ("dot_general", "conv_general_dilated"):
            dtypes = "/".join(sorted({x.aval.dtype.name for x in equation.invars}))
            precision = "fp8" if dtypes.count("float8") == dtypes.count("/") + 1 else dtypes
            found.append(Matmul(equation, next((min(x) for x in operands if x), None), precision))
            results = [_ACTIVATION]
        elif name == "optimization_barrier":
            results = operands
        elif name == "cond":
            results = _walk(bodies[-1], operands[1:], found)
        elif bodies and len(bodies[0].invars) == len(operands):
            if name == "scan":  # A carry may start as a constant.
                operands = [
                    _ACTIVATION if x == _CONSTANT and variable.aval.ndim else x
                    for x, variable in zip(operands, equation.invars, strict=True)
                ]
            results = _walk(bodies[0], operands, found)
        else:
            weights = _ACTIVATION if _ACTIVATION in operands else _CONSTANT.union(*operands)
            results = [weights] * len(equation.outvars)
        known.update(zip(equation.outvars, results, strict=True))
    return [*map(read, jaxpr.outvars)]

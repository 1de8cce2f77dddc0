"""Where each value of a traced loss comes from: the weights, the data, or both."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from jax.extend import core

from jaxprec.programs.bodies import CALLS, body_of, scan_counts
from jaxprec.programs.edits import Place

_VIEWS = {
    *("convert_element_type", "reshape", "transpose", "squeeze", "slice", "copy", "name"),
    *("stop_gradient", "sharding_constraint", "reshard"),
}
_MASKING = {"mul", "add", "sub", "div", "select_n"}
_CUSTOM = {"custom_jvp_call", "custom_vjp_call"}


class View(NamedTuple):
    """An input of the program, only rearranged or rounded.

    Attributes:
      steps: The equations that do that, and the place of each scan that takes a slice of it.
    """

    input: int
    steps: tuple[Any, ...] = ()

    @property
    def scans(self) -> tuple[Place, ...]:
        return tuple(step for step in self.steps if isinstance(step, tuple))


class Origin(NamedTuple):
    """Attributes:

    is_trained: Whether it depends on what is differentiated.
    is_data: Whether it may have the batch's rows.
    """

    is_trained: bool = False
    is_data: bool = False
    view: View | None = None

    @property
    def is_weight(self) -> bool:
        return self.is_trained and not self.is_data


class Origins:
    """Attributes:

    operands: Each equation that has no body to enter, with its operands' origins. Custom gradients,
      `while` loops and `shard_map`s are not entered.
    results: Of the whole program.
    """

    def __init__(self, program: Any, inputs: Sequence[Origin]):
        self.operands: dict[Place, tuple[Any, list[Origin]]] = {}
        viewed = [origin._replace(view=View(index)) for index, origin in enumerate(inputs)]
        self.results = self._follow(program, viewed, ())

    def _follow(self, program: Any, inputs: Sequence[Origin], around: Place) -> list[Origin]:
        jaxpr = body_of(program)
        known = dict(zip(jaxpr.invars, inputs, strict=True))

        def find(atom: Any) -> Origin:
            is_constant = isinstance(atom, core.Literal) or atom not in known
            return Origin(is_data=may_be_data(atom.aval)) if is_constant else known[atom]

        for equation in jaxpr.eqns:
            results = self._step(equation, [*map(find, equation.invars)], (id(equation), *around))
            known.update(zip(equation.outvars, results, strict=True))
        return [*map(find, jaxpr.outvars)]

    def _step(self, equation: Any, inputs: list[Origin], place: Place) -> list[Origin]:
        name, params, result = equation.primitive.name, equation.params, _joined(inputs)
        if name in CALLS and name not in _CUSTOM:
            return self._follow(params[CALLS[name]], inputs, place)
        if name == "cond":
            branches = [self._follow(body, inputs[1:], place) for body in params["branches"]]
            return [_joined([inputs[0], *choices]) for choices in zip(*branches, strict=True)]
        if name == "scan":
            return self._scan(equation, inputs, place)
        if name == "optimization_barrier":
            return inputs
        self.operands[place] = equation, inputs
        if name in _VIEWS and (view := inputs[0].view) and len(inputs) == 1:
            result = result._replace(view=view._replace(steps=(*view.steps, equation)))
        elif name == "broadcast_in_dim" and result.is_trained:
            # Such as a learnt token that every row gets.
            is_copied = equation.outvars[0].aval.size > equation.invars[0].aval.size
            result = result._replace(is_data=result.is_data or is_copied)
        elif name in _MASKING and not any(x.is_trained and x.is_data for x in inputs):
            # A mask, a frozen kernel or noise of a weight's own shape brings no rows.
            shapes = [v.aval.shape for v, x in zip(equation.invars, inputs, strict=True) if x[0]]
            if equation.outvars[0].aval.shape in shapes:
                result = result._replace(is_data=False)
        return [result] * len(equation.outvars)

    def _scan(self, equation: Any, inputs: list[Origin], place: Place) -> list[Origin]:
        fixed, carried = scan_counts(equation)
        carry = [_joined(inputs)._replace(is_data=True)] * carried
        slices = [
            x._replace(view=x.view and x.view._replace(steps=(*x.view.steps, place)))
            for x in inputs[fixed + carried :]
        ]
        results = self._follow(equation.params["jaxpr"], inputs[:fixed] + carry + slices, place)

        def stacked(view: View | None) -> View | None:
            is_restacked = view and view.steps[-1:] == (place,)
            return view._replace(steps=view.steps[:-1]) if view and is_restacked else None

        return carry + [x._replace(view=stacked(x.view)) for x in results[carried:]]


def may_be_data(aval: Any) -> bool:
    """A scalar, such as a step's number or a key, has no rows."""
    return math.prod(getattr(aval, "shape", ())) > 1


def _joined(origins: Sequence[Origin]) -> Origin:
    return Origin(any(x.is_trained for x in origins), any(x.is_data for x in origins))

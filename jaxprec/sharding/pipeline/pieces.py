"""Cutting a traced loss into what precedes a stack, a layer of each kind, and what follows.

So a model and a task need no code for a pipeline. Every stage has the batch. What a piece needs of
it, such as a RoPE table, the piece computes for itself.
"""

import collections
import dataclasses
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxprec.nn.staged import EDGE_NAME, cannot_cut
from jaxprec.programs.bodies import CALLS, body_of, constants_of
from jaxprec.programs.compiler import equations
from jaxprec.programs.edits import Part, part_of, variables
from jaxprec.programs.replay import bind, replay

Operands = Mapping[int, Any]
"""Inputs of the whole program, by position."""


@dataclasses.dataclass(frozen=True)
class Piece:
    """From some operands, and the arrays that reach it, to results and new variables.

    Attributes:
      reads: The positions of its operands.
      trained: Those of them that are differentiated.
      writes: The positions of the variables that it changes.
    """

    part: Part
    reads: tuple[int, ...]
    trained: tuple[int, ...]
    writes: tuple[int, ...]

    @property
    def results(self) -> list[Any]:
        """Their types."""
        return [x.aval for x in self.part.outvars[len(self.writes) :]]

    def __call__(self, operands: Operands, arriving: Sequence[Any]) -> tuple[list[Any], Operands]:
        found = replay(self.part, [*(operands[at] for at in self.reads), *arriving])
        return found[len(self.writes) :], dict(zip(self.writes, found, strict=False))

    def vjp(self, operands: Operands, arriving: Sequence[Any], count: int | None = None) -> tuple:
        """What a call gives, and the pullback of the first `count` results.

        That gives the gradients of the trained operands, and of what arrived. Wherever an array is
        not a float, None stands for its gradient.
        """

        def of(trained: Operands, floats: list[Any]) -> tuple[list[Any], Any]:
            given = [x if own is None else own for x, own in zip(arriving, floats, strict=True)]
            results, changed = self({**operands, **trained}, given)
            return only_floats(results[:count]), (results, changed)

        trained = {at: operands[at] for at in self.trained}
        _, pull, found = jax.vjp(of, trained, only_floats(arriving), has_aux=True)
        return found, pull


def only_floats(arrays: Iterable[Any]) -> list[Array | None]:
    return [x if jnp.issubdtype(jnp.result_type(x), jnp.inexact) else None for x in arrays]


class Pieces(NamedTuple):
    """The stream is x, and whatever else the layers share that depends on a parameter.

    Attributes:
      first: From nothing to the stream.
      layers: For each kind, from the stream to the stream and those side outputs that are used.
      last: From the stream and each kind's stacks of side outputs, to the program's results.
      constants: The operands that the program closed over.
    """

    first: Piece
    layers: list[Piece]
    last: Piece
    constants: Operands


def cut(
    program: Any,
    kinds: int,
    *,
    trained: Collection[int],
    owners: Mapping[int, int],
    updated: Sequence[int],
) -> Pieces:
    """Of a program that called a `Staged` once. The other arguments are positions of its inputs.

    Args:
      owners: The kind of layer that an input belongs to, for those that only its stage has.
      updated: The variables, whose new values are the program's last outputs.
    """
    program = _flattened(program)
    jaxpr = body_of(program)
    steps, inputs = jaxpr.eqns, [*jaxpr.invars, *jaxpr.constvars]
    edges = _edges(steps, kinds)
    count = len(jaxpr.outvars) - len(updated)
    news = zip(updated, jaxpr.outvars[count:], strict=True)
    changed = {at: x for at, x in news if x is not inputs[at]}

    def before(kind: int, edge: str) -> list[Any]:
        return [step.invars[0] for step in edges[kind, edge]]

    def after(kind: int, edge: str) -> list[Any]:
        return [step.outvars[0] for step in edges[kind, edge]]

    def piece(given: list[Any], wanted: list[Any], writes: list[int], kind: int | None) -> Piece:
        part = part_of(steps, given, [*(changed[at] for at in writes), *wanted])
        read = _read_by(part)
        reads = tuple(at for at, x in enumerate(inputs) if x in read)
        if any(map(_edge_of, part.eqns)) or any(owners.get(at, kind) != kind for at in reads):
            raise cannot_cut(
                "something reads or changes a layer's variables from outside that layer, where "
                "another stage may be",
                "Let the layer return what is needed as a side output",
            )
        if any(at in changed and at not in writes for at in reads):
            raise cannot_cut(
                "an earlier stage reads a variable that each call of the model changes",
                "Change it in the task's after_step",
            )
        part = part._replace(invars=[*(inputs[at] for at in reads), *given])
        return Piece(part, reads, tuple(at for at in reads if at in trained), tuple(writes))

    def writes_of(kind: int | None) -> list[int]:
        return [at for at in changed if owners.get(at) == kind]

    for kind in range(kinds):
        _check_keeps_shape(before(0, "input"), before(kind, "output"))
    x = after(kinds - 1, "output")
    stacks = [stack for kind in range(kinds) for stack in after(kind, "sides")]
    ends = [*jaxpr.outvars[:count], *(changed[at] for at in writes_of(None))]
    used = _read_by(part_of(steps, [*x, *stacks], ends))
    sides = [
        [
            own
            for own, stack in zip(before(kind, "side"), after(kind, "sides"), strict=True)
            if stack in used
        ]
        for kind in range(kinds)
    ]

    early = steps[: next(at for at, step in enumerate(steps) if _edge_of(step))]
    learned = downstream(early, [inputs[at] for at in trained if at not in owners])
    shared: set[Any] = set()
    for kind in range(kinds):
        wanted = [*before(kind, "output"), *sides[kind], *(changed[at] for at in writes_of(kind))]
        shared |= _read_by(part_of(steps, [*after(kind, "input"), *learned], wanted))
    travelling = [own for own in learned if own in shared]

    layers = [
        piece(
            [*after(kind, "input"), *travelling],
            [*before(kind, "output"), *travelling, *sides[kind]],
            writes_of(kind),
            kind,
        )
        for kind in range(kinds)
    ]
    first = piece([], [*before(0, "input"), *travelling], [], None)
    arriving = [*x, *travelling, *(stack for stack in stacks if stack in used)]
    last = piece(arriving, list(jaxpr.outvars[:count]), writes_of(None), None)
    return Pieces(first, layers, last, dict(enumerate(constants_of(program), len(jaxpr.invars))))


def downstream(steps: Iterable[Any], sources: Iterable[Any]) -> list[Any]:
    """What these equations make from any of `sources`, in order."""
    reached, found = set(sources), []
    for step in steps:
        if not reached.isdisjoint(variables(step.invars)):
            reached.update(step.outvars)
            found += step.outvars
    return found


def _read_by(part: Part) -> set[Any]:
    return set(variables([*part.outvars, *(x for step in part.eqns for x in step.invars)]))


def _edge_of(equation: Any) -> tuple[int, str, int] | None:
    if equation.primitive.name != "name":
        return None
    match str(equation.params["name"]).split():
        case [name, kind, edge, at] if name == EDGE_NAME:
            return int(kind), edge, int(at)
    return None


def _edges(steps: Sequence[Any], kinds: int) -> Mapping[tuple[int, str], list[Any]]:
    edges, calls = collections.defaultdict(list), 0
    for step in steps:
        if found := _edge_of(step):
            edges[found[:2]].append(step)
            calls += found == (kinds - 1, "input", 0)
    if calls > 1:
        raise cannot_cut(
            f"the loss calls the stack of layers {calls} times",
            "Join those inputs into one batch, for one call",
        )
    if not calls:
        raise cannot_cut(
            "the loss never calls its largest nn.Stack, or does so inside a loop, a branch or a "
            "custom derivative",
            "Call it as `self.layers(x, ...)`, and not its layers one by one",
        )
    return edges


def _check_keeps_shape(inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
    given, found = (
        ", ".join(f"{x.aval.dtype}{list(x.aval.shape)}" for x in side) for side in (inputs, outputs)
    )
    if given != found:
        raise cannot_cut(
            f"the stages send arrays of one shape, and a layer makes {found} of {given}",
            "Move that layer out of the stack",
        )


def _flattened(program: Any) -> Any:
    """With the body of each `jit` or remat around the stack in place of its call."""

    def holds_stack(step: Any) -> bool:
        name = step.primitive.name
        is_plain = name in CALLS and not name.startswith("custom")
        return is_plain and any(map(_edge_of, equations(step.params[CALLS[name]])))

    def apply(step: Any, inputs: list[Any]) -> Sequence[Any]:
        if holds_stack(step):
            return replay(step.params[CALLS[step.primitive.name]], inputs, apply)
        return bind(step, inputs)

    if not any(map(holds_stack, body_of(program).eqns)):
        return program
    return jax.make_jaxpr(lambda *inputs: replay(program, inputs, apply))(*program.in_avals)

"""Running a traced program and its twin together, on the host, through all its control flow.

Each variable holds a pair for each device of the `shard_map` that it is in, and else one pair.
"""

import collections
import dataclasses
import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxprec.audit import primitives
from jaxprec.audit.twin import devices as mesh
from jaxprec.audit.twin import host
from jaxprec.audit.twin.blame import Blame, entering_a_matmul, measure
from jaxprec.audit.twin.devices import Device
from jaxprec.audit.twin.ops import Block, Op, given
from jaxprec.audit.twin.pairs import (
    Cause,
    Difference,
    Pair,
    Tally,
    differ_in_full,
    is_inexact,
    is_sampled,
    mixed,
    pick,
)
from jaxprec.programs.bodies import scan_counts

Value = list[Pair]
RESULT = -1
"""In place of an operand's index."""

_SUMS = primitives.SCATTER_SUMS | primitives.RUNNING | {"reduce_sum"}
_INDEXED = {"gather", "dynamic_slice", "dynamic_update_slice", "scatter"}
_REARRANGING = (
    primitives.COPIES | primitives.RESHAPES | {"optimization_barrier", "reduce_precision"}
)


class CannotRun(Exception):
    """An op fails when it is run alone."""


@dataclasses.dataclass
class Readings:
    """What was seen on the way, by the key of an op.

    Attributes:
      consumed: By operand, the values that went into a matmul, a sum or a lookup, and so were used
        as they were. An error that is undone or diluted before that does no harm.
      results: Those of the ops that were asked for.
      stalls: For the ops that were asked for, how many elements of an operand came out unchanged,
        how many the twin changed, and how many there were.
      endless: The loops that only the twin left, with the causes.
      left_narrow: The ops that the twin had to run narrow.
    """

    consumed: dict[tuple[tuple, int], Tally] = dataclasses.field(
        default_factory=lambda: collections.defaultdict(Tally)
    )
    results: dict[tuple, Tally] = dataclasses.field(default_factory=dict)
    stalls: dict[tuple[tuple, int], np.ndarray] = dataclasses.field(default_factory=dict)
    endless: dict[Op, Pair] = dataclasses.field(default_factory=dict)
    left_narrow: set[str] = dataclasses.field(default_factory=set)


def passes(count: int | None) -> Iterator[bool]:
    """Whether to observe each pass of a loop. That costs several times what a small pass does."""
    due = 0
    for index in itertools.count() if count is None else range(count):
        if is_due := index >= due or index + 1 == count:
            due = index + 1 if index < 64 else int(index * 1.1)
        yield is_due


class Lockstep:
    """With no `blame`, it runs the twin alone, as each pair's `own`.

    It leaves out `jax.debug`'s prints, and its callbacks unless `calls_back` is set.
    """

    def __init__(
        self,
        blame: Blame | None,
        readings: Readings | None = None,
        twin_kernels: Mapping[tuple, host.Kernel] | None = None,
        calls_back: bool = False,
    ):
        self._blame, self.readings = blame, readings or Readings()
        self._twin_kernels, self._calls_back = twin_kernels or {}, calls_back

    def run(
        self, program: Any, inputs: Sequence[Any], feedback: Mapping[int, int] = {}, steps: int = 1
    ) -> list[Pair]:
        """Its last results. `feedback` gives the input that each of some results becomes."""
        block = Block(program)
        values = [[given(*both)] for both in zip(inputs, block.jaxpr.invars, strict=True)]
        with jax.set_mesh(None), np.errstate(all="ignore"):
            return self._repeat(block, values, feedback, steps)

    def _repeat(
        self, block: Block, values: list[Value], feedback: Mapping[int, int], steps: int
    ) -> list[Pair]:
        results: list[Value] = []
        seen = {at: values[at] for at in feedback.values()}
        for observe in passes(steps):
            results.clear()
            if observe := observe and self._blame is not None:
                for at, earlier in seen.items():
                    values[at] = _caught_up(values[at], earlier, None)
            results = self._run(block, values, [{}], observe)
            for source, at in feedback.items():
                values[at] = results[source]
                seen[at] = _without_arrays(results[source]) if observe else seen[at]
        return [pair for (pair,) in results]

    def _run(
        self, block: Block, inputs: Sequence[Value], devices: list[Device], observe: bool
    ) -> list[Value]:
        known: dict[int | None, Value] = {
            key: [pair] * len(devices) for key, pair in block.constants.items()
        }
        known.update(zip(map(id, block.jaxpr.invars), inputs, strict=True))
        for op, reads, writes, last_reads in block.steps:
            operands = [known[key] for key in reads]
            for key in last_reads:
                del known[key]
            results = _HANDLERS.get(op.name, Lockstep._primitive)(
                self, op, operands, devices, observe
            )
            known.update(zip(writes, results, strict=True))
            known.pop(None, None)
        return [known[id(variable)] for variable in block.jaxpr.outvars]

    def _primitive(
        self, op: Op, operands: list[Value], devices: list[Device], observe: bool
    ) -> Sequence[Value]:
        if len(devices) == 1:
            return [[pair] for pair in self._apply(op, [value[0] for value in operands], observe)]
        done: dict[tuple, list[Pair]] = {}  # Devices that hold the same share the work too.
        rows = [tuple(value[at] for value in operands) for at in range(len(devices))]
        for row in rows:
            if row not in done:
                done[row] = self._apply(op, [*row], observe)
        return _transposed([done[row] for row in rows])

    def _apply(self, op: Op, inputs: list[Pair], observe: bool) -> list[Pair]:
        if op.is_closed and op.name not in primitives.BY_HAND:
            self.readings.left_narrow.add(op.name)
        op.twin_kernel = self._twin_kernels.get(op.key)
        try:
            if self._blame is None:
                return [*map(Pair, op.in_fp32(*(host.widen(x.own) for x in inputs)))]
            results = op.run(inputs)
        except Exception as error:
            raise CannotRun(f"{op.name} does not run alone: {error!s:.200}") from error
        if op.move and op.name in _REARRANGING:
            return [
                x.holding(own, None if x.twin is None else twin)
                for x, (own, twin, _) in zip(inputs, results, strict=True)
            ]
        pairs = [_paired(own, twin, observe) for own, twin, _ in results]
        if observe:
            inputs = self._consume(op, inputs)
            for pair, (*_, exact) in zip(pairs, results, strict=True):
                self._blame.explain(op, inputs, pair, exact)
            self._read(op, inputs, pairs)
        return pairs

    def _consume(self, op: Op, inputs: list[Pair]) -> list[Pair]:
        is_matmul = op.name in primitives.CONTRACTIONS
        uses_all = is_matmul or op.is_closed or op.name in _SUMS
        result = []
        for at, x in enumerate(inputs):
            # An optimizer such as Adam magnifies a gradient's least error, by design.
            is_taken = (
                x.is_gradient and not op.in_gradient and op.name not in primitives.SAME_VALUES
            )
            if x.twin is not None and isinstance(x.own, np.ndarray):
                is_index = op.name in _INDEXED and at > 0 and not is_inexact(x.own)
                if uses_all or is_taken or is_index:
                    difference = x.difference
                    if is_inexact(x.own) and is_sampled(x.own) and _is_suspect(x):
                        difference = differ_in_full(x.own, x.twin)
                    self.readings.consumed[op.key, at].add(x, difference)
            result.append(entering_a_matmul(x) if is_matmul or is_taken else x)
        return result

    def _read(self, op: Op, inputs: list[Pair], pairs: list[Pair]) -> None:
        for pair in pairs:
            is_choice = not is_inexact(pair.own) and any(is_inexact(x.own) for x in inputs)
            if is_choice and pair.twin is not None and isinstance(pair.own, np.ndarray):
                self.readings.consumed[op.key, RESULT].add(pair, _of_the_rarer(pair))
            if op.key in self.readings.results:
                self.readings.results[op.key].add(pair, pair.difference)
        for at, x in enumerate(inputs[:2]):
            if (op.key, at) in self.readings.stalls:
                moved = pick(pairs[0].reference) != host.widen(pick(x.reference))
                stayed = moved & (pick(pairs[0].own) == pick(x.own))
                self.readings.stalls[op.key, at] += stayed.sum(), moved.sum(), moved.size

    def _call(self, op: Op, operands: list[Value], *where: Any) -> Sequence[Value]:
        program, inputs = primitives.called(op.equation, operands)
        return self._run(op.block(program), inputs, *where)

    def _scan(
        self, op: Op, operands: list[Value], devices: list[Device], observe: bool
    ) -> Sequence[Value]:
        (fixed, carried), length = scan_counts(op.equation), op.params["length"]
        block, carry = op.block(op.params["jaxpr"]), operands[fixed : fixed + carried]
        stacks = [[_Stack(v.aval, length) for _ in devices] for v in op.equation.outvars[carried:]]
        order = range(length)[:: -1 if op.params["reverse"] else 1]
        seen = carry
        for index, is_due in zip(order, passes(length), strict=True):
            if is_due := is_due and observe:
                carry = [_caught_up(*both, op) for both in zip(carry, seen, strict=True)]
            each = [_cut(value, (index, ...), op, is_due) for value in operands[fixed + carried :]]
            results = self._run(block, [*operands[:fixed], *carry, *each], devices, is_due)
            carry = results[:carried]
            seen = carry if is_due else seen
            for value, own_stacks in zip(results[carried:], stacks, strict=True):
                for pair, stack in zip(value, own_stacks, strict=True):
                    stack.put(index, pair, is_due)
        return [*carry, *([stack.whole(op, observe) for stack in each] for each in stacks)]

    def _while(
        self, op: Op, operands: list[Value], devices: list[Device], observe: bool
    ) -> Sequence[Value]:
        """Each side keeps the carry that it had when its own condition failed."""
        start = op.params["cond_nconsts"]
        end = start + op.params["body_nconsts"]
        test, body = (op.block(op.params[key]) for key in ("cond_jaxpr", "body_jaxpr"))
        carry = seen = operands[end:]
        exits: list[dict[str, list[Pair]]] = [{} for _ in devices]
        verdicts: dict[int, Pair] = {}
        most: dict[int, int] = {}
        for count, is_due in enumerate(passes(None)):
            (goes_on,) = self._run(test, [*operands[:start], *carry], devices, False)
            stops = [(not x.own.all(), not x.reference.all()) for x in goes_on]
            is_news = any(sum(stop) > len(left) for stop, left in zip(stops, exits, strict=True))
            if is_due := observe and (is_due or is_news):
                carry = [_caught_up(*both, op) for both in zip(carry, seen, strict=True)]
                if is_news:
                    (goes_on,) = self._run(test, [*operands[:start], *carry], devices, True)
            for at, (stop, left) in enumerate(zip(stops, exits, strict=True)):
                if stop[0] != stop[1] and not left:
                    verdicts[at], most[at] = goes_on[at], 10 * count + 100
                is_endless = count == most.get(at) and len(left) == 1
                if is_endless and "twin" in left and observe:
                    self.readings.endless[op] = verdicts[at]
                for side, stopped in zip(("own", "twin"), stop, strict=True):
                    if stopped or is_endless:
                        left.setdefault(side, [value[at] for value in carry])
            if not (active := [at for at, left in enumerate(exits) if len(left) < 2]):
                break
            carry = self._on_some(
                body, [*operands[start:end], *carry], devices, active, is_due, carry
            )
            seen = carry if is_due else seen
        return _transposed([
            [_joined(*both, verdicts.get(at), op) for both in zip(x["own"], x["twin"], strict=True)]
            for at, x in enumerate(exits)
        ])  # fmt: skip

    def _on_some(
        self,
        block: Block,
        operands: list[Value],
        devices: list[Device],
        active: Collection[int],
        observe: bool,
        others: Sequence[Value],
    ) -> list[Value]:
        """The devices that are not active have `others` for results."""
        inputs = [[value[at] for at in active] for value in operands]
        results = self._run(block, inputs, [devices[at] for at in active], observe)
        made = (dict(zip(active, value, strict=True)) for value in results)
        return [
            [new.get(at, old) for at, old in enumerate(value)]
            for new, value in zip(made, others, strict=True)
        ]

    def _cond(
        self, op: Op, operands: list[Value], devices: list[Device], observe: bool
    ) -> Sequence[Value]:
        branches, (which, *rest) = op.params["branches"], operands

        def taking(choices: list[int], observe: bool) -> list[Value]:
            results = [which] * len(op.dtypes)
            for choice in sorted(set(choices)):
                active = [at for at, own in enumerate(choices) if own == choice]
                block = op.block(branches[min(max(choice, 0), len(branches) - 1)])
                results = self._on_some(block, rest, devices, active, observe, results)
            return results

        owns = taking([int(x.own) for x in which], observe)
        if all(x.twin is None for x in which):
            return owns
        twins = taking([int(x.reference) for x in which], False)
        return [
            [
                own if x.twin is None else _joined(own, twin, x, op)
                for own, twin, x in zip(*both, which, strict=True)
            ]
            for both in zip(owns, twins, strict=True)
        ]

    def _shard_map(
        self, op: Op, operands: list[Value], devices: list[Device], observe: bool
    ) -> Sequence[Value]:
        inner = mesh.devices_of(op.params)

        def shards(pair: Pair, spec: Any) -> Value:
            windows = [mesh.window(device, spec, pair.own.shape) for device in inner]
            cuts = {
                window: _cut([pair], (*itertools.starmap(slice, window), ...), op, observe)[0]
                for window in windows
            }
            return [cuts[window] if len(cuts) > 1 else pair for window in windows]

        def whole(parts: Value, spec: Any, shape: tuple[int, ...]) -> Pair:
            own, twin = _on_both(lambda xs: mesh.assemble(xs, inner, spec, shape), parts)
            return measure(Pair(own, twin), parts, op) if observe else Pair(own, twin)

        specs = zip(operands, op.params["in_specs"], strict=True)
        inputs = [[x for pair in value for x in shards(pair, spec)] for value, spec in specs]
        everywhere: list[Device] = [{**outer, **device} for outer in devices for device in inner]
        results = self._run(op.block(op.params["jaxpr"]), inputs, everywhere, observe)
        starts = range(0, len(everywhere), len(inner))
        return [
            [whole(value[at : at + len(inner)], spec, variable.aval.shape) for at in starts]
            for value, spec, variable in zip(results, op.params["out_specs"], op.equation.outvars)  # noqa: B905
        ]

    def _collective(
        self, op: Op, operands: list[Value], devices: list[Device], observe: bool
    ) -> Sequence[Value]:
        def exchange(arrays: list[Any]) -> list[Any]:
            return mesh.COLLECTIVES[op.name](op.params, arrays)

        results = [list(value) for value in operands]
        for value, group in itertools.product(results, mesh.groups(op.params, devices)):
            parts = [value[at] for at in group]
            rounds = op.name in primitives.DEVICE_SUMS and host.narrow(parts[0].own.dtype)
            owns, twins = _on_both(exchange, parts, rounds)
            exacts = exchange([host.widen(x.own) for x in parts]) if rounds and observe else None
            made: dict[int, Pair] = {}
            for index, (at, own) in enumerate(zip(group, owns, strict=True)):
                if id(own) not in made:
                    made[id(own)] = pair = Pair(own, twins and twins[index])
                    if exacts and self._blame:
                        self._blame.explain(op, parts, pair, exacts[index])
                        self._read(op, [], [pair])
                    elif observe:
                        measure(pair, parts, op)
                value[at] = made[id(own)]
        return results

    def _debug(self, op: Op, operands: list[Value], *where: Any) -> Sequence[Value]:
        if self._calls_back and op.name == "debug_callback":
            for row in _transposed(operands):
                op.params["callback"](*(pair.own for pair in row))
        return []

    def _axis_index(
        self, op: Op, operands: list[Value], devices: list[Device], observe: bool
    ) -> Sequence[Value]:
        places = (mesh.position(device, op.params["axis_name"])[0] for device in devices)
        return [[Pair(np.asarray(at, np.int32)) for at in places]]


_HANDLERS: dict[str, Callable[..., Sequence[Value]]] = {
    **dict.fromkeys(primitives.CALLS, Lockstep._call),
    **dict.fromkeys(primitives.DEBUGGING, Lockstep._debug),
    **dict.fromkeys(mesh.COLLECTIVES, Lockstep._collective),
    **{
        op: getattr(Lockstep, f"_{op}")
        for op in ("scan", "while", "cond", "shard_map", "axis_index")
    },
}


class _Stack:
    """One result of a scan, on one device."""

    def __init__(self, aval: Any, length: int):
        self._aval, self._pairs = aval, [None] * length
        self._seen: list[Pair] = []

    def put(self, index: int, pair: Any, is_observed: bool) -> None:
        self._pairs[index] = pair
        self._seen += [pair] * is_observed

    def whole(self, op: Op, observe: bool) -> Pair:
        if not self._pairs:
            return Pair(host.to_host(jnp.zeros(self._aval.shape, self._aval.dtype)))
        pair = Pair(*_on_both(lambda xs: host.library_of(xs[0]).stack(xs), self._pairs))
        seen, self._pairs, self._seen = self._seen, [], []
        return measure(pair, seen, op) if observe else pair


def _transposed(rows: Sequence[Sequence[Pair]]) -> list[Value]:
    return [list(column) for column in zip(*rows, strict=True)]


def _on_both(fn: Callable[[list[Any]], Any], parts: Sequence[Any], rounds: bool = False) -> tuple:
    differs = rounds or any(x.twin is not None for x in parts)
    return fn([x.own for x in parts]), fn([x.wide for x in parts]) if differs else None


def _paired(own: Any, twin: Any, observe: bool) -> Pair:
    """A twin that turns out the same is dropped, so that what follows is computed once."""
    if twin is None or not isinstance(own, np.ndarray):
        return Pair(own, twin)
    if is_inexact(own) and not (observe and np.array_equal(host.widen(pick(own)), pick(twin))):
        return Pair(own, twin)
    return Pair(own, None if np.array_equal(host.widen(own), twin) else twin)


def _of_the_rarer(pair: Pair) -> Difference:
    """A comparison's wrong results count against its rarer outcome."""
    if pair.own.dtype != bool:
        return pair.difference
    fewer, more = sorted(np.count_nonzero(x) / x.size for x in (pair.own, pair.twin))
    return Difference(pair.difference.error, min(more, 1 - fewer))


def _is_suspect(pair: Pair) -> bool:
    fresh = sum(share for cause, share in pair.shares.items() if cause.op and not cause.is_noise)
    return pair.difference.relative**2 * fresh > 0.03**2


def _cut(value: Value, index: tuple, op: Op, observe: bool) -> Value:
    made = {x: Pair(x.own[index], None if x.twin is None else x.twin[index]) for x in value}
    return [measure(made[x], [x], op) if observe else made[x] for x in value]


def _caught_up(value: Value, seen: Value, op: Any) -> Value:
    """After passes that were not observed, the error is taken to have the causes it had before."""
    return [
        now if now.shares is before.shares else measure(Pair(now.own, now.twin), [before], op)
        for now, before in zip(value, seen, strict=True)
    ]


def _without_arrays(value: Value) -> Value:
    return [pair.holding(np.zeros(()), None) for pair in value]


def _joined(own: Pair, twin: Pair, verdict: Pair | None, op: Op) -> Pair:
    """The result of a loop or a branch, where `verdict` sent the two sides different ways."""
    if own is twin or verdict is None:
        return own
    pair = _paired(own.own, twin.wide, True)
    measure(pair, [own], op)
    before = min(own.difference.error, pair.difference.error)
    shares = verdict.shares or {Cause(op, "flip"): 1.0}
    pair.shares = mixed([(before, own.shares), (pair.difference.error - before, shares)])
    return pair

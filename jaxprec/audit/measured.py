"""Running a traced function beside its twin, and how far apart their results are."""

import dataclasses
import math
from collections.abc import Iterable, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxprec.audit.graph import Graph, Node
from jaxprec.audit.primitives import ELEMENTWISE, SAME_VALUES, SUMS
from jaxprec.audit.rules.common import number, source
from jaxprec.audit.tracing import Traced, program_of
from jaxprec.audit.twin import host
from jaxprec.audit.twin.blame import Blame
from jaxprec.audit.twin.lockstep import Lockstep, Readings
from jaxprec.audit.twin.ops import Op
from jaxprec.audit.twin.pairs import Kind, Pair, Tally, chunks, dot, is_inexact
from jaxprec.matmul import Native
from jaxprec.matmul.format import standing_in
from jaxprec.ops.kernels import use_kernels
from jaxprec.programs.dataflow import upstream


@dataclasses.dataclass(frozen=True, eq=False)
class Output:
    """One array of a function's last call.

    Attributes:
      error: For floats, relative in the L2 norm; infinite for a NaN, for no finite number, or for
        an infinity that the twin lacks. For integers, the fraction that differs. For keys, NaN.
    """

    name: str
    node: Node
    pair: Pair
    error: float


@dataclasses.dataclass
class Run:
    outputs: list[Output]
    readings: Readings
    steps: int
    feedback: Mapping[int, int]


def run(
    traced: Traced, graph: Graph, watched: Iterable[Node], feedback: Mapping[int, int], steps: int
) -> Run:
    kinds = twins_own(graph)
    kernels = {node.key: _twin_kernel(node, kind) for node, kind in kinds.items()}
    readings = Readings(results={node.key: Tally() for node in watched})
    readings.stalls = {(node.key, at): np.zeros(3, int) for node, at in steps_of_state(graph)}

    def follows_exp(op: Op) -> bool:
        start = [graph.by_key[op.key]] if op.key in graph.by_key else []
        history = upstream(start, lambda node: node.op in ELEMENTWISE)
        return any(node.op in ("exp", "exp2", "logistic") for node in history)

    blame = Blame({node.key: kind for node, kind in kinds.items()}, follows_exp)
    lockstep = Lockstep(blame, readings, kernels)
    pairs = lockstep.run(traced.program, traced.inputs, feedback, steps)
    errors = (error_of(pair.own, pair.twin) for pair in pairs)
    outputs = map(Output, traced.output_names, graph.outputs, pairs, errors)
    return Run([*outputs], readings, steps, feedback)


def errors_without_formats(traced: Traced, graph: Graph, run: Run) -> tuple[list[float], set[str]]:
    """The errors against a twin with exact matmuls and no fused kernel, and what stays narrow.

    A format is made of integer arithmetic, which no change of dtypes takes out. So the twin that
    runs beside the program quantizes too, as it should: a format's noise is no fault.
    """
    if not (
        run.readings.left_narrow
        or any(map(_is_in_a_format, graph.having("bitcast_convert_type", "reduce_max")))
    ):
        return [output.error for output in run.outputs], set()
    with (
        standing_in(Native(jnp.float32)),
        use_kernels(attention="tiled", experts="loop", scan="xla"),
    ):
        program = program_of(traced.trace())
    owns = [output.pair.own for output in run.outputs]
    run.outputs.clear()  # Their twins would double the memory.
    twin = Lockstep(None)
    exact = twin.run(program, traced.inputs, run.feedback, run.steps)
    errors = [error_of(own, pair.own) for own, pair in zip(owns, exact, strict=True)]
    return errors, twin.readings.left_narrow


def _is_in_a_format(node: Node) -> bool:
    return any("/jaxprec/matmul/" in frame.file for frame in node.site.frames)


@np.errstate(all="ignore")
def error_of(own: Any, twin: Any) -> float:
    if not isinstance(own, np.ndarray):
        return math.nan
    if not own.size:
        return 0.0
    if not is_inexact(own):
        return 0.0 if twin is None else float(np.mean(own != twin))
    error = power = 0.0
    has_a_number = False
    for a, b in chunks(own, own if twin is None else twin):
        if not math.isfinite(dot(a, a) + dot(b, b)):
            # Equal infinities, such as a mask's, are right.
            if (~np.isfinite(a - b) & (a != b)).any():
                return math.inf
            a, b = a[np.isfinite(a)], b[np.isfinite(a)]
        has_a_number |= bool(a.size)
        power += dot(b, b)
        a -= b
        error += dot(a, a)
    if not has_a_number or (error and not power):
        return math.inf
    return math.sqrt(error / power) if error else 0.0


def steps_of_state(graph: Graph) -> list[tuple[Node, int]]:
    """The narrow sums and products that an argument goes straight into, and as which operand."""
    return [
        (node, at)
        for node in graph.having("mul", *SUMS)
        if node.is_narrow
        for at, x in enumerate(node.inputs)
        if source(x).op == "input" and source(x).shape == x.shape == node.shape
    ]


def twins_own(graph: Graph) -> dict[Node, Kind]:
    """The ops that lose what FP32 would keep, though they would lose it in FP32 too."""
    found: dict[Node, Kind] = {}
    for node in graph.having("bitcast_convert_type"):
        if node.is_narrow and node.inputs[0].op == "or" and node.site.passes_through("_uniform"):
            found[node] = "random"
    for cast in graph.having("convert_element_type"):
        if cast.is_narrow and 100 < (largest := float(jnp.finfo(cast.dtype).max)) < 1e5:
            for node in upstream(cast.inputs, lambda n: n.op in SAME_VALUES | _CLIPS):
                bounds = (
                    [abs(x) for x in map(number, node.inputs) if x] if node.op in _CLIPS else []
                )
                if bounds and len(bounds) == len(node.inputs) - 1 and min(bounds) > largest / 2:
                    found[node] = "saturation"
    return found


_CLIPS = {"min", "max", "clamp"}


def clipped_operand(node: Node) -> int:
    return next(at for at, x in enumerate(node.inputs) if number(x) is None)


def _twin_kernel(node: Node, kind: Kind) -> host.Kernel:
    if kind == "saturation":
        at = clipped_operand(node)
        return lambda *operands: [np.broadcast_to(operands[at], node.shape)]
    rng, step = np.random.default_rng(0), np.float32(jnp.finfo(node.dtype).eps)

    def finer(bits: np.ndarray) -> list[np.ndarray]:
        """A uniform number from 1 to 2, with the low bits that FP32 would have drawn."""
        low = rng.integers(int(step * 2**23), size=bits.shape).astype(np.float32) * np.float32(
            2**-23
        )
        return [np.asarray(host.widen(bits.view(node.dtype)) + low)]

    return finer

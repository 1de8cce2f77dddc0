"""The audit from end to end: trace, apply the rules, measure, and group what was found."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
from flax import linen, nnx

from jaxprec.audit.graph import Graph
from jaxprec.audit.measured import RULE, unexplained_errors
from jaxprec.audit.noise import format_to_try, layer_decibels, suggest_policy
from jaxprec.audit.primitives import body_of
from jaxprec.audit.report import Finding, Report
from jaxprec.audit.rules import RULES, collectives
from jaxprec.audit.rules.common import Hit
from jaxprec.audit.tracing import Traced
from jaxprec.audit.waivers import check_waivers, reason_to_waive
from jaxprec.audit.widen import measure_errors
from jaxprec.errors import InputError


def check(
    fn: Callable,
    *args: Any,
    waive: Mapping[str, str] | None = None,
    measure: bool = True,
    matmul: str | None = None,
) -> Report:
    """Trace `fn(*args)`, and report where low precision does it harm.

    Args:
      fn: A function, an NNX model, or a Linen module, whose first argument is then its variables.
      args: Pytrees of arrays or of `jax.ShapeDtypeStruct`. Other leaves are passed as they are.
      waive: A reason for each "rule", "rule@file.py:12" or "rule@module/path" that you accept.
      measure: If no argument is a shape alone, also run the program, as it is and in FP32.
      matmul: The format whose noise is measured in each dense layer. By default it is the model's
        own, or MXFP8 for a model with none.

    Example:
      >>> import jax.numpy as jnp
      >>> def count(ones, bins):
      ...     return jax.ops.segment_sum(ones, bins, 1)
      >>> report = check(count, jnp.ones(1024, jnp.bfloat16), jnp.zeros(1024, int))
      >>> report.findings[0].rule, report.errors
      ('narrow-scatter', {'result': 0.75})
    """
    check_waivers(waive := waive or {})
    if isinstance(fn, nnx.Module):
        fn, args = _call_model, (fn, *args)
    format = format_to_try(fn, args, matmul)
    traced = Traced(fn.apply if isinstance(fn, linen.Module) else fn, args)
    graph = Graph(traced.stage.jaxpr, traced.input_names)
    hits = [(rule, hit) for rule, find in RULES.items() for hit in find(graph)]
    unseen = [f"{n.op} at {n.site.users.file}:{n.site.users.line}" for n in graph.opaque]
    if _spans_devices(traced, graph) and collectives.partitioner_may_add(graph):
        try:
            found = collectives.find_partitioned(traced.stage.lower())
            hits += [("narrow-collective", hit) for hit in found]
        except (ValueError, RuntimeError, NotImplementedError) as error:
            unseen.append(f"sums across devices, since it does not compile here: {error!s:.200}")

    def judged(hits: list[tuple[str, Hit]]) -> list[Finding]:
        return [dataclasses.replace(f, waiver=reason_to_waive(f, waive)) for f in _grouped(hits)]

    findings = judged(hits)
    measured: dict[str, Any] = {}
    if measure and traced.is_concrete:
        run = measure_errors(traced)
        # An NNX transform hands back all of a model, changed or not.
        named = zip(traced.output_names, graph.outputs, strict=True)
        outputs = {name: node for name, node in named if node.name != name}
        measured["errors"] = {name: x for name, x in run.errors.items() if name in outputs}
        measured["left_narrow"] = tuple(run.left_narrow)
        findings += judged([(RULE, hit) for hit in unexplained_errors(run, outputs, findings)])
        unseen += [f"{op}'s own rounding, which the FP32 run has too" for op in run.left_narrow]
        unseen += [
            f"the error of {name}, which is zero but for rounding" for name in run.only_noise
        ]
        try:
            if ratios := layer_decibels(fn, args, format):
                measured |= {"layer_decibels": ratios, "policy": suggest_policy(ratios, format)}
        except InputError as error:
            unseen.append(f"the layers' noise in {format.title}: with the model in FP32, {error}")
    return Report(
        findings=tuple(finding for finding in findings if not finding.waiver),
        waived=tuple(finding for finding in findings if finding.waiver),
        not_checked=tuple(sorted(set(unseen))),
        **measured,
    )


def _call_model(model: Any, *args: Any) -> Any:
    return model(*args)


def _spans_devices(traced: Traced, graph: Graph) -> bool:
    placed = [getattr(x, "sharding", None) for x in traced.inputs]
    placed += [node.params.get("sharding") for node in graph.having("sharding_constraint")]
    for equation in body_of(traced.stage.jaxpr).eqns:
        placed += [
            s for key in ("in_shardings", "out_shardings") for s in equation.params.get(key, ())
        ]
    meshes = (getattr(sharding, "mesh", None) for sharding in placed)
    return any(
        mesh.size > 1 for mesh in (*meshes, jax.sharding.get_abstract_mesh()) if mesh is not None
    )


def _grouped(hits: list[tuple[str, Hit]]) -> Iterator[Finding]:
    groups: dict[tuple, list[Hit]] = {}
    for rule, hit in hits:
        own, inner = hit.site.users, hit.site.innermost
        groups.setdefault((own.file, own.line, rule, inner.file, inner.function), []).append(hit)
    for (file, line, rule, *_), group in sorted(groups.items()):
        first, inner = group[0], group[0].site.innermost
        library = inner.file.rpartition("-packages/")[2]
        yield Finding(
            rule=rule,
            file=file,
            line=line,
            inside=None
            if inner == first.site.users
            else f"{inner.function} ({library}:{inner.line})",
            modules=tuple(sorted({hit.site.module for hit in group})),
            count=len(group),
            problem=first.problem,
            fix=first.fix,
        )

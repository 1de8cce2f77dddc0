"""The audit from end to end: trace, apply the rules, measure, and group what was found."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from flax import linen, nnx

from jaxprec.audit import measured
from jaxprec.audit.feedback import trace_with_feedback
from jaxprec.audit.graph import Graph, Node
from jaxprec.audit.noise import format_to_try, layer_decibels, suggest_policy
from jaxprec.audit.primitives import CONTRACTIONS
from jaxprec.audit.report import Finding, Report
from jaxprec.audit.rules import RULES, collectives
from jaxprec.audit.rules.common import Hit
from jaxprec.audit.sites import Site
from jaxprec.audit.symptoms import causes, examine
from jaxprec.audit.symptoms.limits import Symptom, fresh_error
from jaxprec.audit.tracing import Traced
from jaxprec.audit.twin.lockstep import CannotRun
from jaxprec.audit.waivers import check_waivers, reason_to_waive
from jaxprec.errors import InputError
from jaxprec.programs.bodies import body_of
from jaxprec.programs.dataflow import upstream


def check(
    fn: Callable,
    *args: Any,
    steps: int = 1,
    waive: Mapping[str, str] | None = None,
    measure: bool = True,
    matmul: str | None = None,
) -> Report:
    """Trace `fn(*args)`, and report where low precision does it harm.

    Args:
      fn: A function, an NNX model, or a Linen module, whose first argument is then its variables.
      args: Pytrees of arrays or of `jax.ShapeDtypeStruct`. Other leaves are passed as they are.
      steps: How many calls to measure. The result, or else its first item, is the next call's
        first argument, and what a call changes in an NNX object is kept for the next.
      waive: A reason for each "rule", "rule@file.py:12" or "rule@module/path" that you accept.
      measure: If no argument is a shape alone, also run the program beside its FP32 twin.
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
    if isinstance(fn, nnx.Module):
        fn, args = call_model, (fn, *args)
    format = format_to_try(fn, args, matmul)
    audit = Audit(fn.apply if isinstance(fn, linen.Module) else fn, args, steps, waive, measure)
    errors, left_narrow = audit.errors()
    unseen = audit.unseen + [
        f"{op}'s own rounding, which the FP32 run has too" for op in left_narrow
    ]
    layers: dict[str, Any] = {}
    try:
        if measure and audit.traced.is_concrete and (ratios := layer_decibels(fn, args, format)):
            layers = {"layer_decibels": ratios, "policy": suggest_policy(ratios, format)}
    except (InputError, CannotRun) as error:
        unseen.append(f"the layers' noise in {format.title}: with the model in FP32, {error}")
    return Report(
        findings=tuple(finding for finding in audit.found if not finding.waiver),
        waived=tuple(finding for finding in audit.found if finding.waiver),
        harmless=tuple(audit.harmless),
        not_checked=tuple(sorted(set(unseen))),
        errors=errors,
        left_narrow=left_narrow,
        **layers,
    )


def call_model(model: Any, *args: Any) -> Any:
    return model(*args)


class Audit:
    """One function's findings, for `check` and for `mend`.

    Attributes:
      found: Each finding, waived or not, with the hits behind it.
      unseen: What could not be checked.
    """

    def __init__(
        self,
        fn: Callable,
        args: Sequence[Any],
        steps: int,
        waive: Mapping[str, str] | None,
        measure: bool,
    ):
        self._waive = waive or {}
        check_waivers(self._waive)
        if isinstance(steps, bool) or not isinstance(steps, int | np.integer) or steps < 1:
            raise InputError(f"steps must be a whole number, 1 or more, not {steps!r}.")
        traced, feedback = trace_with_feedback(fn, args) if steps > 1 else (Traced(fn, args), {})
        self.traced = traced
        self.graph = graph = Graph(traced.program, traced.input_names, traced.inputs)
        self.unseen = [f"{n.op} at {n.site.users.file}:{n.site.users.line}" for n in graph.opaque]
        self.harmless: list[Finding] = []
        self._run: measured.Run | None = None

        hits = [(rule, hit) for rule, find in RULES.items() for hit in find(graph)]
        if _spans_devices(traced, graph) and collectives.partitioner_may_add(graph):
            try:
                found = collectives.find_partitioned(traced.stage.lower(), graph)
                hits += [("narrow-collective", hit) for hit in found]
            except (ValueError, RuntimeError, NotImplementedError) as error:
                self.unseen.append(
                    f"sums across devices, since it does not compile here: {error!s:.200}"
                )
        self.found = self._grouped(hits)
        if measure and traced.is_concrete:
            watched = [hit.harm for _, hit in hits if hit.harm]
            try:
                self._run = measured.run(traced, graph, watched, feedback, int(steps))
            except CannotRun as error:
                self.unseen.append(f"any error by measuring, since {error}")
            else:
                with np.errstate(all="ignore"):
                    self._weigh(self._run)
        elif steps > 1:
            self.unseen.append("what builds up over the steps, which takes real arrays to measure")

    def errors(self) -> tuple[dict[str, float], tuple[str, ...]]:
        """Each output's distance from FP32, and the ops that stayed narrow in that."""
        if self._run is None:
            return {}, ()
        errors, left = measured.errors_without_formats(self.traced, self.graph, self._run)
        self._run = None
        named = zip(self.traced.output_names, self.graph.outputs, errors, strict=True)
        # An NNX transform hands back all of a model, changed or not.
        kept = {name: x for name, node, x in named if node.name != name and not math.isnan(x)}
        return kept, tuple(sorted(left))

    def _weigh(self, run: measured.Run) -> None:
        """Dismisses the rules' findings that do no harm, and adds what they missed."""
        of_updates = (hits for f, hits in self.found.items() if f.rule == "narrow-update")
        known = {node for hits in of_updates for hit in hits for node in hit.ops}
        symptoms, only_noise = examine(self.graph, run, known)
        self.unseen += [f"the error of {x}, which is zero but for rounding" for x in only_noise]
        # Of one line's symptoms the first is told, and one in narrow state has the better advice.
        symptoms.sort(key=lambda x: bool(x.state) - 2 * bool(x.state and x.state.is_narrow))

        accepted = {(f.file, f.line) for f in self.found if f.waiver}
        by_line: dict[tuple, list[Hit]] = {}
        for symptom in symptoms:
            if not _is_accepted(symptom, accepted):
                for hit in causes.hits_of(symptom):
                    by_line.setdefault(hit.site.users[:2], []).append(hit)

        explained: dict[Finding, list[Hit]] = {}
        unmeasured: dict[Finding, list[Hit]] = {}
        for finding, hits in self.found.items():
            seen = [] if finding.waiver else by_line.get((finding.file, finding.line), [])
            if seen and causes.explains(finding.rule, seen[0]):
                with_measurement = dataclasses.replace(
                    finding,
                    problem=f"{finding.problem} {seen[0].measurement}",
                    error=max(hit.error or 0 for hit in seen),
                    stored=_stored(hits + seen),
                )
                explained[with_measurement] = hits + seen
            elif seen:
                seen += [seen[0]._replace(ops=hit.ops) for hit in hits]
            elif finding.waiver or any(_does_harm(hit, run) for hit in hits):
                unmeasured[finding] = hits
            else:
                self.harmless.append(finding)
        lines = {(finding.file, finding.line) for finding in explained}
        rest = (hit for line, hits in by_line.items() if line not in lines for hit in hits)
        found = explained | self._grouped([(causes.RULE, hit) for hit in rest])
        # The main cause of each error comes first, and what was not seen to do harm comes last.
        ranks = {line: rank for rank, line in enumerate(by_line)}
        ranked = sorted(found, key=lambda finding: ranks[finding.file, finding.line])
        self.found = {finding: found[finding] for finding in ranked} | unmeasured

    def _grouped(self, hits: list[tuple[str, Hit]]) -> dict[Finding, list[Hit]]:
        groups: dict[tuple, list[Hit]] = {}
        for rule, hit in hits:
            own, inner = hit.site.users, hit.site.innermost
            within = () if rule == causes.RULE else (inner.file, inner.function)
            groups.setdefault((own.file, own.line, rule, *within), []).append(hit)
        findings = {}
        for key in sorted(groups):
            finding = _finding(key[2], groups[key])
            waiver = reason_to_waive(finding, self._waive)
            findings[dataclasses.replace(finding, waiver=waiver)] = groups[key]
        return findings


def _finding(rule: str, group: list[Hit]) -> Finding:
    first = group[0]
    own, inner = first.site.users, first.site.innermost
    library = inner.file.rpartition("-packages/")[2]
    return Finding(
        rule=rule,
        file=own.file,
        line=own.line,
        inside=None if inner == own else f"{inner.function} ({library}:{inner.line})",
        modules=tuple(sorted({hit.site.module for hit in group})),
        count=len(group),
        problem=f"{first.problem} {first.measurement}".strip(),
        fix=first.fix,
        error=max((hit.error for hit in group if hit.error is not None), default=None),
        stored=_stored(group),
    )


def _stored(hits: list[Hit]) -> str | None:
    return next((hit.stored.name or "a constant" for hit in hits if hit.stored), None)


def _does_harm(hit: Hit, run: measured.Run) -> bool:
    if hit.harm is None:
        return True
    tally = run.readings.results[hit.harm.key]
    error = fresh_error(tally.difference.relative, tally.shares)
    # What did not run, such as a branch that was not taken, has not been cleared.
    return not tally.count or tally.difference.is_broken or error > hit.tolerance


def _is_accepted(symptom: Symptom, lines: set[tuple[str, int]]) -> bool:
    """Whether it comes of a waived finding. Whoever waives a rounding has not accepted a NaN."""
    if not lines or not math.isfinite(symptom.error):
        return False
    history: list[Node] = list(upstream([symptom.node], lambda node: node.op not in CONTRACTIONS))
    born = (Site.of(cause.op.origin) for cause in symptom.causes)
    return any(site.users[:2] in lines for site in (*born, *(node.site for node in history)))


def _spans_devices(traced: Traced, graph: Graph) -> bool:
    placed = [getattr(x, "sharding", None) for x in traced.inputs]
    placed += [node.params.get("sharding") for node in graph.having("sharding_constraint")]
    for equation in body_of(traced.program).eqns:
        placed += [
            s for key in ("in_shardings", "out_shardings") for s in equation.params.get(key, ())
        ]
    meshes = (getattr(sharding, "mesh", None) for sharding in placed)
    return any(
        mesh.size > 1 for mesh in (*meshes, jax.sharding.get_abstract_mesh()) if mesh is not None
    )

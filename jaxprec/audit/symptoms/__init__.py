"""Which of the errors that a run measured are faults.

An error counts where it is used: in a result, a matmul, a sum or a lookup.
"""

from jaxprec.audit.graph import Graph, Node
from jaxprec.audit.measured import Run
from jaxprec.audit.symptoms.changes import Changes
from jaxprec.audit.symptoms.limits import SMALL, Judge, Symptom
from jaxprec.audit.symptoms.results import Results
from jaxprec.audit.symptoms.uses import of_endless_loops, of_uses
from jaxprec.audit.twin.pairs import is_inexact


def examine(graph: Graph, run: Run, known_updates: set[Node]) -> tuple[list[Symptom], list[str]]:
    """The symptoms, and the names of the outputs that are zero but for rounding."""
    judge = Judge(graph, run.feedback)
    results = Results(judge, run.outputs)
    changes = Changes(judge, graph, run, known_updates, results.only_noise)
    found: list[Symptom] = []
    wrong: list[Node] = []
    for output in run.outputs:
        if output not in results.only_noise:
            found += [*changes.of(output), *results.of(output)]
            if output.error > (SMALL if is_inexact(output.pair.own) else 0):
                wrong.append(output.node)
    found += of_uses(judge, graph, run.readings, [*wrong, *changes.wrong])
    found += of_endless_loops(graph, run.readings)
    # An error that was found before a matmul is found again behind it, where it only shows.
    first = [next(iter(symptom.causes), None) for symptom in found]
    born = {cause.op for cause in first if cause and not cause.is_noise}
    found = [
        x for x, c in zip(found, first, strict=True) if not (c and c.is_noise and c.op in born)
    ]
    return found, [output.name for output in results.only_noise]

"""What a compiled program executes, and the bytes that it moves."""

from jaxprec.plan.work import work_of
from jaxprec.programs import hlo

_FREE = {
    "bitcast",
    "constant",
    "get-tuple-element",
    "parameter",
    "tuple",
    "after-all",
    "add-dependency",
}


class Program(hlo.Program):
    def __init__(self, compiled):
        super().__init__(compiled)
        self.temporaries = compiled.memory_analysis().temp_size_in_bytes

    def executed(self, name=None, times=1):
        """The kernels and collectives in their order, each with how often it runs.

        A loop of unknown length counts once, and so does each branch of a conditional.
        """
        for instruction in self.computations[name or self.entry]:
            if instruction.opcode in ("while", "call", "conditional"):
                for inner in instruction.called:
                    yield from self.executed(inner, times * (instruction.trips or 1))
            elif instruction.opcode not in _FREE:
                yield instruction, times

    def bytes_moved(self):
        """Each kernel's operands and results, once each: a model that knows no cache."""
        return sum(times * work_of(self, kernel).bytes for kernel, times in self.executed())

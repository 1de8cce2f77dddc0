"""The instructions of a compiled program, read from its text."""

import dataclasses
import functools
import math
import re
from collections.abc import Iterator
from typing import Any

import jax

_HEADER = re.compile(r"(ENTRY )?%(\S+) \(.*\{$")
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%(\S+) = (.*?) ([\w-]+)\((.*?)\)(,.*|)$")
_ARRAY = re.compile(r"(\w+)\[([\d,]*)\]")
_FREE = {
    "bitcast",
    "constant",
    "get-tuple-element",
    "parameter",
    "tuple",
    "after-all",
    "add-dependency",
}


@dataclasses.dataclass(frozen=True)
class Shape:
    dtype: str
    dims: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.dims)

    @property
    def bytes(self) -> int:
        bits = re.search(r"\d+", self.dtype)
        return self.size * (int(bits[0]) if bits else 8) // 8


@dataclasses.dataclass(frozen=True)
class Instruction:
    name: str
    opcode: str
    result: str
    operands: tuple[str, ...]
    attributes: str

    @functools.cached_property
    def shapes(self) -> list[Shape]:
        return [
            Shape(dtype, tuple(int(n) for n in dims.split(",") if n))
            for dtype, dims in _ARRAY.findall(self.result)
        ]

    @property
    def bytes(self) -> int:
        return sum(shape.bytes for shape in self.shapes)

    @property
    def target(self) -> str:
        """A custom call's."""
        return self.find(r'custom_call_target="(.*?)"')

    def find(self, pattern: str) -> str:
        found = re.search(pattern, self.attributes)
        return found[1] if found else ""

    def called(self) -> list[str]:
        lists = re.findall(r"(?:calls|body|to_apply|_computations?)=(\{.*?\}|\S+)", self.attributes)
        return re.findall(r"%([\w.-]+)", " ".join(lists))


class Program:
    def __init__(self, compiled: jax.stages.Compiled):
        memory: Any = compiled.memory_analysis()
        self.temporaries: int = memory.temp_size_in_bytes
        self.computations: dict[str, list[Instruction]] = {}
        self.named: dict[str, Instruction] = {}
        self._tables: dict[str, dict[int, str]] = {}
        body: list[Instruction] = []
        table: dict[int, str] = {}
        for line in (compiled.as_text() or "").splitlines():
            if line in ("FileNames", "FunctionNames", "FileLocations", "StackFrames"):
                table = self._tables[line] = {}
            elif line[:1].isdecimal():
                number, _, entry = line.partition(" ")
                table[int(number)] = entry.strip('"')
            elif header := _HEADER.match(line):
                body = self.computations[header[2]] = []
                if header[1]:
                    self.entry = header[2]
            elif found := _INSTRUCTION.match(line):
                name, result, opcode, operands, attributes = found.groups()
                operands = tuple(re.findall(r"%([\w.-]+)", operands))
                self.named[name] = Instruction(name, opcode, result, operands, attributes)
                body.append(self.named[name])

    def executed(
        self, name: str | None = None, times: int = 1
    ) -> Iterator[tuple[Instruction, int]]:
        """The kernels and collectives in their order, each with how often it runs.

        A loop of unknown length counts once, and so does each branch of a conditional.
        """
        for instruction in self.computations[name or self.entry]:
            if instruction.opcode in ("while", "call", "conditional"):
                trips = int(instruction.find(r'known_trip_count":\{"n":"(\d+)') or 1)
                for inner in instruction.called():
                    yield from self.executed(inner, times * trips)
            elif instruction.opcode not in _FREE:
                yield instruction, times

    def inside(self, instruction: Instruction) -> Iterator[Instruction]:
        """`instruction` and all that it calls, such as a fusion's parts."""
        yield instruction
        for name in instruction.called():
            for inner in self.computations[name]:
                yield from self.inside(inner)

    def frames(self, instruction: Instruction) -> Iterator[tuple[str, int, str]]:
        """The file, line and function of each call that led to it, innermost first."""

        def row(table: str, number: int) -> list[int]:
            return [int(n) for n in re.findall(r"=(\d+)", self._tables[table][number])]

        number = int(instruction.find(r"stack_frame_id=(\d+)") or 0)
        while number:
            location, parent = row("StackFrames", number)
            file, function, line, *_ = row("FileLocations", location)
            yield self._tables["FileNames"][file], line, self._tables["FunctionNames"][function]
            number = parent - 1  # XLA prints it one too high.

    def operand_shapes(self, instruction: Instruction) -> list[Shape]:
        return [shape for name in instruction.operands for shape in self.named[name].shapes]

    def bytes_moved(self) -> int:
        """Each kernel's operands and results, once each: a model that knows no cache."""
        return sum(times * self._bytes_moved(kernel) for kernel, times in self.executed())

    def _bytes_moved(self, kernel: Instruction) -> int:
        operands = self.operand_shapes(kernel)
        if "jaxprec_quantize" in kernel.attributes:
            # It writes only its segment of the buffers: two layouts, and a scale for each 32.
            return operands[0].bytes + 2 * operands[0].size * 33 // 32
        # Transformer Engine's second result is scratch memory.
        results = kernel.shapes[:1] if "gemm" in kernel.target else kernel.shapes
        return sum(shape.bytes for shape in (*operands, *results))

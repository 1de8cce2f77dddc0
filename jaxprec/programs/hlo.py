"""The instructions of a compiled program, read from its text."""

import dataclasses
import functools
import math
import re
from collections.abc import Iterator

import jax

_HEADER = re.compile(r"(ENTRY )?%(\S+) \(.*\{$")
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%(\S+) = (.*?) ([\w-]+)\((.*?)\)(,.*|)$")
_ARRAY = re.compile(r"(\w+)\[([\d,]*)\](\{[^}]*S\(5\))?")
_CALLED = re.compile(r"(?:calls|body|to_apply|_computations?)=(\{.*?\}|\S+)")


@dataclasses.dataclass(frozen=True)
class Shape:
    dtype: str
    dims: tuple[int, ...]
    on_host: bool = False

    def __str__(self) -> str:
        return f"{self.dtype}[{','.join(map(str, self.dims))}]"

    @property
    def size(self) -> int:
        return math.prod(self.dims)

    @property
    def bits(self) -> int:
        """Of an element."""
        found = re.search(r"\d+", self.dtype)
        return int(found[0]) if found else 8

    @property
    def bytes(self) -> int:
        return self.size * self.bits // 8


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
            Shape(dtype, tuple(int(n) for n in dims.split(",") if n), bool(space))
            for dtype, dims, space in _ARRAY.findall(self.result)
        ]

    @property
    def bytes(self) -> int:
        return sum(shape.bytes for shape in self.shapes)

    @property
    def target(self) -> str:
        """A custom call's."""
        return self.find(r'custom_call_target="(.*?)"')

    @property
    def scope(self) -> str:
        """JAX's name stack."""
        return self.find(r'op_name="(.*?)"')

    @property
    def called(self) -> list[str]:
        """The computations that it runs, but for a loop's condition."""
        return re.findall(r"%([\w.-]+)", " ".join(_CALLED.findall(self.attributes)))

    @property
    def trips(self) -> int | None:
        """A loop's, if the compiler knows them."""
        found = self.find(r'known_trip_count":\{"n":"(\d+)')
        return int(found) if found else None

    def find(self, pattern: str) -> str:
        found = re.search(pattern, self.attributes)
        return found[1] if found else ""

    def numbers(self, pattern: str) -> list[int]:
        return [int(n) for n in re.findall(r"\d+", self.find(pattern))]


class Program:
    def __init__(self, compiled: jax.stages.Compiled | str):
        text = compiled if isinstance(compiled, str) else compiled.as_text() or ""
        self.computations: dict[str, list[Instruction]] = {}
        self.named: dict[str, Instruction] = {}
        self._tables: dict[str, dict[int, str]] = {}
        body: list[Instruction] = []
        table: dict[int, str] = {}
        for line in text.splitlines():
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

    def operand_shapes(self, instruction: Instruction) -> list[Shape]:
        return [shape for name in instruction.operands for shape in self.named[name].shapes]

    def inside(self, instruction: Instruction) -> Iterator[Instruction]:
        """`instruction` and all that it calls, such as a fusion's parts."""
        yield instruction
        for name in instruction.called:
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

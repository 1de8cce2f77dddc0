"""Where in the source an operation came from."""

import dataclasses
import functools
import itertools
import sysconfig
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import flax
import jax

import jaxprec

_JAX_SCOPES = ("checkpoint", "rematted_computation", "shard_map", "while", "body")
_AUDIT = str(Path(__file__).parent)
_JAX = str(Path(jax.__file__).parent)
_PACKAGE = Path(jaxprec.__file__).parent
_LIBRARIES = tuple(
    f"{folder}/"
    for folder in {
        *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
        Path(flax.__file__).parent,
        _JAX,
        _PACKAGE,
    }
)


class Frame(NamedTuple):
    file: str
    line: int
    function: str


@dataclasses.dataclass(frozen=True)
class Site:
    """The calls and the named scopes around an operation.

    Attributes:
      frames: Innermost first. For a gradient, those of the forward operation that caused it.
      scopes: Outermost first.
    """

    frames: Sequence[Frame]
    scopes: Sequence[str] = ()
    in_gradient: bool = False

    @classmethod
    def of(cls, equations: Sequence[Any]) -> "Site":
        """From an equation and the calls around it, innermost first."""
        infos = [equation.source_info for equation in equations]
        # A nested call's traceback may stop at that call, which the next equation's goes on from.
        traces = [info.traceback.frames for info in infos if info.traceback is not None]
        frames = [Frame(f.file_name, f.line_num, f.function_name) for t in traces for f in t]
        scopes = [name for equation in reversed(equations) for name in _scopes(equation)]
        stack = (entry for info in infos for entry in info.name_stack.stack)
        return cls(frames, scopes, any(entry.name == "transpose" for entry in stack))

    @functools.cached_property
    def _outside_jax(self) -> list[Frame]:
        frames = [f for f in self.frames if not f.file.startswith((f"{_JAX}/", "<frozen"))]
        # What called the audit is no part of the program.
        inside = itertools.takewhile(lambda f: f.function != call_the_program.__name__, frames)
        return [frame for frame in inside if not frame.file.startswith(_AUDIT)]

    @property
    def innermost(self) -> Frame:
        return next(iter(self._outside_jax), Frame("(JAX)", 0, ""))

    @property
    def users(self) -> Frame:
        """The innermost line that is not an installed library's, if there is one."""
        own = (frame for frame in self._outside_jax if not is_installed(frame.file))
        return next(own, self.innermost)

    @property
    def module(self) -> str:
        # JAX names scopes of its own after einsums and remats.
        names = [name for name in self.scopes if "->" not in name and name not in _JAX_SCOPES]
        return "/".join(names) or self.innermost.function

    def passes_through(self, function: str) -> bool:
        return any(frame.function.partition(".")[0] == function for frame in self.frames)


def place_of(equations: Sequence[Any]) -> tuple:
    """Of an equation and the calls around it. It is the same for each pass of a Python loop."""
    return equations[0].primitive, *(equation.source_info.traceback for equation in equations)


def signature(equations: Sequence[Any]) -> tuple:
    """Of an equation and the calls around it. It is the same when the function is traced again."""

    def calls(equation: Any) -> Iterator[tuple[Any, int]]:
        traceback = equation.source_info.traceback
        for code, offset in zip(*traceback.raw_frames(), strict=True) if traceback else ():
            if code is call_the_program.__code__:
                return
            if not code.co_filename.startswith((f"{_JAX}/", _AUDIT)):
                yield code, offset

    return tuple((equation.primitive.name, *calls(equation)) for equation in equations)


def call_the_program(fn: Any, args: Sequence[Any]) -> Any:
    """Its frame marks where the program's own begin."""
    return fn(*args)


def _scopes(equation: Any) -> list[str]:
    stack = equation.source_info.name_stack.stack
    names = [entry.name for entry in stack if type(entry).__name__ == "Scope"]
    # In the gradient of a remat, JAX gives the scopes around it twice.
    half = names[: len(names) // 2]
    return half if names == half * 2 and equation.params.get("differentiated") else names


def is_installed(file: str) -> bool:
    return file.startswith(_LIBRARIES) or "-packages/" in file

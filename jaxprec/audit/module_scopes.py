"""Named scopes for NNX modules, so that a finding has a layer's path.

Linen names a scope after each module. NNX does not, and has no hook around a call, so this watches
the calls as a profiler would. It changes no class and no model.
"""

import contextlib
import functools
import inspect
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import jax
from flax import nnx

from jaxprec.convert import path_name

_Hook = Callable[[FrameType], None]
_TOOL_IDS = (3, 4)  # The ids that `sys.monitoring` reserves for no kind of tool.


class _Call:
    def __init__(self, module: nnx.Module, frame: FrameType):
        self.module, self.frame, self.scope = module, frame, contextlib.ExitStack()

    @functools.cached_property
    def _paths(self) -> dict[int, str]:
        return {id(inner): path_name(path) for path, inner in nnx.iter_modules(self.module)}

    def path_of(self, inner: "_Call") -> str | None:
        """A transform such as `nnx.remat` calls a copy, but has the original as an argument."""
        for frame, _ in traceback.walk_stack(inner.frame):
            if frame is self.frame:
                break
            for value in frame.f_locals.values():
                for x in value if isinstance(value, tuple) else [value]:
                    if type(x) is type(inner.module) and id(x) in self._paths:
                        return self._paths[id(x)]
        return None


def naming_nnx_modules() -> contextlib.AbstractContextManager[None]:
    """Each module that is called inside runs in a scope named by its path within its caller."""
    calls: list[_Call] = []
    thread = threading.get_ident()

    def enter(frame: FrameType) -> None:
        module: Any = frame.f_locals.get(next(iter(frame.f_code.co_varnames), ""))
        # A call of `super().__call__` stays in the same scope.
        is_new = isinstance(module, nnx.Module) and not (calls and calls[-1].module is module)
        if is_new and threading.get_ident() == thread:
            call = _Call(module, frame)
            name = calls[-1].path_of(call) if calls else None
            call.scope.enter_context(jax.named_scope(name or type(module).__name__))
            calls.append(call)

    def leave(frame: FrameType) -> None:
        if calls and calls[-1].frame is frame:
            calls.pop().scope.close()

    methods = (inspect.unwrap(vars(cls).get("__call__", cls)) for cls in _subclasses(nnx.Module))
    codes = {id(f.__code__): f.__code__ for f in methods if inspect.isfunction(f)}
    monitoring = getattr(sys, "monitoring", None)
    if monitoring and (free := [tool for tool in _TOOL_IDS if not monitoring.get_tool(tool)]):
        return _monitoring(monitoring, free[0], codes, enter, leave)
    return _tracing(codes, enter, leave)


@contextlib.contextmanager
def _monitoring(api: Any, tool: int, codes: dict, enter: _Hook, leave: _Hook) -> Iterator[None]:
    events = api.events
    hooks = {events.PY_START: enter, events.PY_RETURN: leave, events.PY_UNWIND: leave}
    with contextlib.ExitStack() as undo:
        api.use_tool_id(tool, "jaxprec.audit")
        undo.callback(api.free_tool_id, tool)
        for event, hook in hooks.items():
            api.register_callback(tool, event, lambda *_, hook=hook: hook(sys._getframe(1)))
            undo.callback(api.register_callback, tool, event, None)
        for code in codes.values():
            api.set_local_events(tool, code, events.PY_START | events.PY_RETURN)
            undo.callback(api.set_local_events, tool, code, 0)
        api.set_events(tool, events.PY_UNWIND)
        undo.callback(api.set_events, tool, 0)
        yield


@contextlib.contextmanager
def _tracing(codes: dict, enter: _Hook, leave: _Hook) -> Iterator[None]:
    """For Python 3.11, which has no `sys.monitoring`. JAX traces at half its speed under this."""

    def on_event(frame: FrameType, event: str, _: Any) -> Callable | None:
        if id(frame.f_code) not in codes:
            return None
        if event in ("call", "return"):  # A frame that raises returns too.
            (enter if event == "call" else leave)(frame)
        return on_event

    previous = sys.gettrace()
    sys.settrace(on_event)
    try:
        yield
    finally:
        sys.settrace(previous)


def _subclasses(cls: Any) -> Iterator[Any]:
    for child in cls.__subclasses__():
        yield child
        yield from _subclasses(child)

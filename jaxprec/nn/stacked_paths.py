"""Where the layers of a model with scanned runs lie in the model as it is stored."""

from typing import Any

from flax import nnx

from jaxprec.nn.stack import Run, Stack
from jaxprec.nn.staged import Staged

Path = tuple[Any, ...]
NO_LAYER = -1
"""In the path of a pipeline's empty slot."""


class StackedPaths:
    """Of a model after `stack_runs`."""

    def __init__(self, model: nnx.Module):
        self._layers: dict[Path, list[Path]] = {}
        for path, stack in nnx.iter_modules(model):
            if isinstance(stack, Stack) and any(isinstance(x, Run | Staged) for x in stack.entries):
                self._add(path, stack)

    def __call__(self, path: Path) -> list[Path]:
        """The stored paths that `path` stands for: within a run, one for each repeat."""
        for end in range(len(path) + 1):
            if layers := self._layers.get(path[:end]):
                return [(*layer, *path[end:]) for layer in layers]
        return [path]

    def _add(self, path: Path, stack: Stack) -> None:
        start = 0
        for index, entry in enumerate(stack.entries):
            if isinstance(entry, Staged):
                for kind, rows in enumerate(entry.rows):
                    held = [row for row in rows if row is not None or kind not in entry.tied]
                    stored = [(*path, NO_LAYER if row is None else row) for row in held]
                    self._layers[(*path, index, "body", kind)] = stored
            elif isinstance(entry, Run):
                period = len(entry.body)
                end = start + entry.layer_count
                for place in range(period):
                    stored = [(*path, at) for at in range(start + place, end, period)]
                    self._layers[(*path, index, "body", place)] = stored
                start = end
            else:
                self._layers[(*path, index)] = [(*path, start)]
                start += 1

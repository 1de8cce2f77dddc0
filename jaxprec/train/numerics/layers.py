"""Which layer of a model a parameter or a module counts towards."""

import itertools

from flax import nnx

from jaxprec.convert import path_name
from jaxprec.nn.stack import Stack
from jaxprec.nn.stacked_paths import Path


class Layers:
    """A layer is an entry of a `Stack`, or else of a list, or else an attribute of the model.

    Attributes:
      parameters: The path of each, in the order of the step's sums of squares.
    """

    def __init__(self, model: nnx.Module):
        modules = dict(nnx.iter_modules(model))
        self.parameters: list[Path] = [x for x, _ in nnx.to_flat_state(nnx.state(model, nnx.Param))]
        self._stacks = {path for path, module in modules.items() if isinstance(module, Stack)}
        self._dicts = {path for path, module in modules.items() if isinstance(module, nnx.Dict)}
        # A model that only wraps another has that one's layers.
        levels = zip(*(path[:-2] for path in self.parameters), strict=False)
        self._depth = 1 + len([*itertools.takewhile(lambda keys: len({*keys}) == 1, levels)])

    def of(self, path: Path) -> str:
        ends = [end + 1 for end in range(len(path)) if path[:end] in self._stacks]
        for end, key in enumerate(path):
            if isinstance(key, int) or path[:end] in self._dicts:
                ends.append(end + 1)
        return name_of(path[: ends[0] if ends else self._depth])


def name_of(path: Path) -> str:
    return path_name(path) or "model"

"""Where each array of a training run lives."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
from flax import nnx
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxprec.errors import InputError
from jaxprec.parallel.mesh import AXES, check_batch_size, check_mesh, count_devices, split_axes
from jaxprec.sharding.cuts import Cut, Path, cut_parameters
from jaxprec.sharding.trees import Tree, split_model, tree_path

Model = TypeVar("Model", bound=nnx.Module)


class Layout:
    """The methods take parameters, or any tree that holds trees like them, as optimizer state does.

    Args:
      task: With the model, it decides what the `tensor` axis does. If either needs whole sequences
        (or graphs) on a device, that axis splits the rows and the weights as `fsdp` does.
      over_data: Whether stored parameters, and so the optimizer's state, are cut over `data` too.

    Attributes:
      row_axes, sequence_axes: Those that cut a batch's first dimension, and its second.
      arrival_axes: Those that cut its rows as the processes bring them.
    """

    def __init__(self, model: nnx.Module, mesh: Mesh, task: Any = None, *, over_data: bool = False):
        check_mesh(mesh)
        self.mesh = mesh
        self.sequence_axes = split_axes(mesh, ["tensor"] if _splits_sequences(model, task) else [])
        self.row_axes = tuple(a for a in split_axes(mesh, AXES) if a not in self.sequence_axes)
        # Each process brings rows of its own, even if it then works on a stretch of another's.
        groups = mesh.devices.reshape(-1, mesh.shape["tensor"])
        spans = any(len({device.process_index for device in peers}) > 1 for peers in groups)
        self.arrival_axes = split_axes(mesh, AXES) if spans else self.row_axes
        self.cuts = cut_parameters(
            model, mesh, tensor_parallel=bool(self.sequence_axes), over_data=over_data
        )
        trees = split_model(model)
        self._paths = {tree_path(at) for tree in trees for at, _ in jax.tree.leaves_with_path(tree)}

    @property
    def padding(self) -> int:
        """The zeros that are stored after the parameters, so that their shards are equal."""
        return sum(math.prod(cut.stored_shape) - math.prod(cut.shape) for cut in self.cuts.values())

    @property
    def expert_owners(self) -> tuple[str, ...]:
        return next((cut.owners for cut in self.cuts.values() if cut.owners), ())

    def remarks(self) -> Iterator[str]:
        if self.padding:
            yield f"{self.padding:,} zeros pad the weights that the mesh does not divide"
        if "tensor" in self.row_axes:
            yield "this model or task needs whole rows, so mesh.tensor acts as mesh.fsdp does"

    def check_batch(self, rows: int, length: int, microbatches: int) -> None:
        check_batch_size(rows, count_devices(self.mesh, self.row_axes), microbatches)
        check_batch_size(rows, count_devices(self.mesh, self.arrival_axes), 1)
        if length % (size := count_devices(self.mesh, self.sequence_axes)):
            raise InputError(
                f"mesh.tensor is {size}, which does not divide rows of {length} tokens. Set "
                f"data.seq_len to a multiple of it, such as {-(-length // size) * size}."
            )

    def specs(self, tree: Any) -> Any:
        """A parameter that still needs padding has no even shards, and is replicated."""
        return self._map(
            lambda cut, x: cut.spec if cut and x.shape == cut.stored_shape else P(), tree
        )

    def shardings(self, tree: Any) -> Any:
        return jax.tree.map(lambda spec: NamedSharding(self.mesh, spec), self.specs(tree))

    def pad(self, tree: Any) -> Any:
        return self._map(lambda cut, x: cut.pad(x) if cut and x.shape == cut.shape else x, tree)

    def trim(self, tree: Any) -> Any:
        return self._map(
            lambda cut, x: cut.trim(x) if cut and x.shape == cut.stored_shape else x, tree
        )

    def zero_padding(self, tree: Any) -> Any:
        return self._map(lambda cut, x: cut.zero_padding(x) if cut else x, tree)

    def owner(self, key_path: jax.tree_util.KeyPath) -> Path:
        """The longest path of one of the model's arrays that ends this one, or else all of it."""
        path = tree_path(key_path)
        return next((path[at:] for at in range(len(path)) if path[at:] in self._paths), path)

    def _map(self, fn: Callable[[Cut | None, Any], Any], tree: Any) -> Any:
        def visit(key_path: jax.tree_util.KeyPath, leaf: Any) -> Any:
            cut = self.cuts.get(self.owner(key_path))
            return fn(cut if cut and leaf.shape in (cut.shape, cut.stored_shape) else None, leaf)

        return jax.tree.map_with_path(visit, tree)


def is_built_in(model: nnx.Module, task: Any) -> bool:
    """Whether the task, if there is one, and every layer are of our own classes."""
    parts = [module for _, module in nnx.iter_modules(model)] + ([] if task is None else [task])
    return all(type(x) is nnx.List or type(x).__module__.startswith("jaxprec.") for x in parts)


def _splits_sequences(model: nnx.Module, task: Any) -> bool:
    parts = [model] if task is None else [model, task]
    # Someone else's layer or loss may look across tokens, and would see only a stretch of them.
    return all(getattr(x, "_splits_sequences", False) for x in parts) and is_built_in(model, task)


@dataclasses.dataclass(frozen=True)
class Blueprint:
    """A model that may be too large to exist in any form but a run's own.

    Attributes:
      model: Abstract.
      make: Its parameters and its other variables, padded and sharded as a layout stores them.
    """

    model: nnx.Module
    make: Callable[[Layout], tuple[Tree, Tree]]


def init_sharded(build: Callable[[], Model], mesh: Mesh) -> Model:
    """Call `build` so that each device makes only its own shards of the model's weights.

    A weight that the mesh does not divide is replicated here; `fit` pads and shards it.
    """
    model = nnx.eval_shape(build)
    shardings = Layout(model, mesh).shardings(split_model(model))
    nnx.update(model, *jax.jit(lambda: split_model(build()), out_shardings=shardings)())
    return model

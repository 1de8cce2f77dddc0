"""Where each array of a training run lives."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import jax
from flax import nnx
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxprec import nn
from jaxprec.errors import InputError
from jaxprec.mxfp8.format import BLOCK
from jaxprec.parallel.mesh import WEIGHT_AXES, check_mesh, count_devices, split_axes
from jaxprec.train.state import tree_path

Model = TypeVar("Model", bound=nnx.Module)
Path = tuple[str, ...]
WeightLayer = nn.Linear | nn.GroupedLinear | nn.Embed


def weights(model: nnx.Module) -> Iterator[tuple[Path, WeightLayer, nnx.Variable]]:
    """Each kernel and embedding table, with its layer. One that two layers own is left out."""
    shared = {path for paths in nnx.find_duplicates(model, only=nnx.Param) for path in paths}
    owners = {id(node) for path, node in nnx.iter_graph(model) if path in shared}
    for path, layer in nnx.iter_modules(model):
        if isinstance(layer, WeightLayer):
            name = "embedding" if isinstance(layer, nn.Embed) else "kernel"
            variable = getattr(layer, name)
            if (
                isinstance(variable, nnx.Param)
                and variable.ndim == (3 if isinstance(layer, nn.GroupedLinear) else 2)
                and id(variable) not in owners
            ):
                yield (*map(str, path), name), layer, variable


class Cut(NamedTuple):
    """Attributes:

    dim: What `axes` split, counted from the end. A device gathers that before each use.
    owners: The axes that share out a layer's experts.
    """

    dim: int | None
    axes: tuple[str, ...]
    owners: tuple[str, ...] = ()


class Layout:
    """Kernels and embedding tables are cut over the weight axes; all else is replicated.

    Routed experts are shared out over `expert`, and each is cut over `fsdp`.

    Attributes:
      uncut: The weights with no dimension that the devices divide.
    """

    def __init__(self, model: nnx.Module, mesh: Mesh):
        check_mesh(mesh)
        self.mesh = mesh
        self._shapes = {path: variable.shape for path, _, variable in weights(model)}
        self.cuts = {path: self._cut(path, layer) for path, layer, _ in weights(model)}
        self.uncut = [path for path, cut in self.cuts.items() if cut.axes and cut.dim is None]

    def _cut(self, path: Path, layer: WeightLayer) -> Cut:
        shape, axes = self._shapes[path], split_axes(self.mesh, WEIGHT_AXES)
        owners = split_axes(self.mesh, ["expert"] if getattr(layer, "_is_routed", False) else [])
        if owners:
            if shape[0] % (size := self.mesh.shape["expert"]):
                divisors = [n for n in range(1, shape[0] + 1) if shape[0] % n == 0]
                raise InputError(
                    f"mesh.expert is {size}, which does not divide the {shape[0]} experts. The "
                    f"nearest that does is {min(divisors, key=lambda n: abs(n - size))}."
                )
            shape, axes = shape[1:], split_axes(self.mesh, ["fsdp"])
        return Cut(
            _dim_to_cut(shape, count_devices(self.mesh, axes)) if axes else None, axes, owners
        )

    def specs(self, tree: Any) -> Any:
        """For parameters, or for any tree that holds trees like them, as optimizer state does."""

        def spec(key_path: jax.tree_util.KeyPath, leaf: Any) -> P:
            path = tree_path(key_path)
            for owner in (path[start:] for start in range(len(path))):
                if owner in self.cuts and leaf.shape == self._shapes[owner]:
                    dim, axes, owners = self.cuts[owner]
                    split = {-3: owners or None} | ({} if dim is None else {dim: axes})
                    if any(split.values()):
                        return P(*map(split.get, range(-leaf.ndim, 0)))
            return P()

        return jax.tree.map_with_path(spec, tree)

    def shardings(self, tree: Any) -> Any:
        return jax.tree.map(lambda spec: NamedSharding(self.mesh, spec), self.specs(tree))


def _dim_to_cut(shape: tuple[int, ...], devices: int) -> int | None:
    if len(shape) == 3 and shape[0] % devices == 0:
        return -3  # Whole experts.
    # Shards of whole blocks can be quantized where they lie, and travel as bytes.
    fits = (
        dim for unit in (BLOCK * devices, devices) for dim in (-1, -2) if shape[dim] % unit == 0
    )
    return next(fits, None)


def init_sharded(build: Callable[[], Model], mesh: Mesh) -> Model:
    """Call `build` so that each device makes only its own shards of the model's weights."""
    model = nnx.eval_shape(build)

    def initialise() -> Any:
        return nnx.to_pure_dict(nnx.state(build()))

    shardings = Layout(model, mesh).shardings(nnx.to_pure_dict(nnx.state(model)))
    nnx.update(model, jax.jit(initialise, out_shardings=shardings)())
    return model

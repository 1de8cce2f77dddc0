"""How a layer declares its sharding. `jaxprec.sharding` reads nothing else of a model.

A dense layer's `parallel=` says how its kernel may be sharded. Without it, the kernel is sharded as
FSDP does, and all-gathered for each matmul. `sequence_parallel = True` on a class says that its own
code is right on any shard of a batch's rows and of their tokens. `context_parallel = True` adds
that it takes neither a column-parallel kernel's output nor what `tp_group` gathers for whole
sequences.
"""

import dataclasses
from typing import Any

from jax.sharding import Mesh

from jaxprec.errors import InputError
from jaxprec.parallel.collectives import Axes
from jaxprec.parallel.mesh import Role, axes_with, count_devices, nearest_divisor


@dataclasses.dataclass(frozen=True)
class ColumnParallel:
    """A block's first kernel. It takes a sequence shard, and gives whole sequences.

    Attributes:
      widths: The segments of its output, such as queries, keys and values. A device gets a shard of
        each.
      units: How many there are of what a shard must hold whole, such as heads.
      name: What an error calls those.
    """

    widths: tuple[int, ...]
    units: int
    name: str = "heads or features of a block"

    def __post_init__(self) -> None:
        object.__setattr__(self, "widths", tuple(self.widths))
        if self.units < 1 or any(width % self.units for width in self.widths):
            raise InputError(f"units must divide each of {self.widths}, but is {self.units}.")


@dataclasses.dataclass(frozen=True)
class RowParallel:
    """A block's last kernel. It takes a shard of the features, and gives a sequence shard."""


@dataclasses.dataclass(frozen=True)
class GatheredOnce:
    """A small kernel, which is all-gathered once a step and not for each matmul."""


@dataclasses.dataclass(frozen=True)
class ExpertParallel:
    """Experts that stay on their own devices, since `RoutedExperts` sends the tokens there."""


Parallel = ColumnParallel | RowParallel | GatheredOnce


def expert_axes(mesh: Mesh, experts: int) -> Axes:
    """Those that shard `ExpertParallel` kernels by index: the tensor group too, if it divides.

    Not context shards: a device's buffers would then have to allow for a whole sequence's tokens.
    """
    axes, both = axes_with(mesh, Role.EXPERTS), axes_with(mesh, Role.EXPERTS | Role.FEATURES)
    if experts % (size := count_devices(mesh, axes)):
        raise InputError(
            f"mesh.{axes[0]} is {size}, which does not divide the {experts} experts. The nearest "
            f"that does is {nearest_divisor(experts, size)}."
        )
    return axes if experts % count_devices(mesh, both) else both


def is_sequence_parallel(layer: Any) -> bool:
    """A subclass inherits the declaration unless it overrides a method, other than `__init__`.

    The new code might look across tokens, and would see only a shard of them.
    """
    return _declaring(layer, "sequence_parallel") is not None


def is_context_parallel(layer: Any) -> bool:
    """Inherited likewise. Each of jaxprec's own classes is, if it is sequence-parallel."""
    if (declaring := _declaring(layer, "sequence_parallel")) is None:
        return False
    if hasattr(layer, "context_parallel"):
        return _declaring(layer, "context_parallel") is not None
    return declaring.__module__.startswith("jaxprec.")


def _declaring(layer: Any, declaration: str) -> type | None:
    """The class from which `layer` has it, if it is true and still holds."""
    classes = type(layer).__mro__
    for index, declaring in enumerate(classes):
        if declaration in vars(declaring):
            names = {name for below in (layer, *classes[:index]) for name in vars(below)}
            methods = (getattr(declaring, name, None) for name in names - {"__init__"})
            holds = getattr(layer, declaration) and not any(map(callable, methods))
            return declaring if holds else None
    return None

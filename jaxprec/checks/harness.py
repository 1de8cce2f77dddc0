"""Running a small program as a training step does, and reading each device's results."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxprec.parallel.mesh import knowing_domains

QUICK_MATMULS = {"xla_gpu_enable_triton_gemm": False}


@dataclasses.dataclass(frozen=True)
class Harness:
    """Every device of `mesh` runs the program, inside `shard_map`. All processes must take part.

    Attributes:
      options: The step's `compiler_options`, as pairs. They can change which kernel XLA picks.
    """

    mesh: Mesh
    options: tuple[tuple[str, Any], ...] = ()

    @property
    def device(self) -> Any:
        return self.mesh.devices.flat[0]

    @property
    def local_positions(self) -> list[int]:
        """Of this process's devices in the flattened mesh."""
        local = set(self.mesh.local_devices)
        return [at for at, device in enumerate(self.mesh.devices.flat) if device in local]

    @property
    def for_twins(self) -> "Harness":
        """With matmuls left to cuBLAS, so that XLA compiles and tunes no kernel for them."""
        return Harness(self.mesh, tuple(QUICK_MATMULS.items()))

    def compile(self, fn: Callable, *inputs: Any) -> jax.stages.Compiled:
        """`fn` takes one device's arrays, with the shapes and dtypes of `inputs`."""

        def on_device(*arrays: jax.Array) -> Any:
            return jax.tree.map(lambda y: y[None], fn(*(x[0] for x in arrays)))

        spec = self._sharding.spec
        program = jax.shard_map(
            on_device, mesh=self.mesh, in_specs=spec, out_specs=spec, check_vma=False
        )
        shapes = [
            jax.ShapeDtypeStruct((self.mesh.size, *x.shape), x.dtype, sharding=self._sharding)
            for x in inputs
        ]
        with knowing_domains(self.mesh):
            return jax.jit(program, compiler_options=dict(self.options)).lower(*shapes).compile()

    def place(self, inputs: Mapping[int, Sequence[np.ndarray]]) -> list[jax.Array]:
        """From the arrays of each local position."""

        def whole(index: int, like: np.ndarray) -> jax.Array:
            def shard(at: Any) -> np.ndarray:
                return inputs[at[0].start or 0][index][None]

            shape = self.mesh.size, *like.shape
            return jax.make_array_from_callback(shape, self._sharding, shard)

        return [whole(*pair) for pair in enumerate(next(iter(inputs.values())))]

    def replicate(self, *inputs: np.ndarray) -> list[jax.Array]:
        return self.place(dict.fromkeys(self.local_positions, inputs))

    def fetch(self, results: Any) -> list[Any]:
        """Each local position's, in NumPy."""

        def own(position: int, x: jax.Array) -> np.ndarray:
            device = self.mesh.devices.flat[position]
            return np.asarray(next(s.data for s in x.addressable_shards if s.device == device))[0]

        return [jax.tree.map(lambda x, at=at: own(at, x), results) for at in self.local_positions]

    def run(self, fn: Callable, *inputs: np.ndarray) -> list[Any]:
        """What each local device makes of the same inputs."""
        return self.fetch(self.compile(fn, *inputs)(*self.replicate(*inputs)))

    @property
    def _sharding(self) -> NamedSharding:
        return NamedSharding(self.mesh, P(self.mesh.axis_names))


def both_passes(fn: Callable, dy: jax.Array, **operands: jax.Array) -> dict[str, jax.Array]:
    """`fn(*operands)` as "y", and the gradient of each operand under its name with a "d"."""
    y, pullback = jax.vjp(fn, *operands.values())
    gradients = pullback(dy.astype(y.dtype))
    return {"y": y} | {f"d{name}": x for name, x in zip(operands, gradients, strict=True)}

"""What a mixture of experts needs for expert parallelism."""

from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.sharding import Mesh
from jaxtyping import Float, Int

from jaxprec.errors import InputError
from jaxprec.nn.grouped_linear import GroupedLinear
from jaxprec.ops.expert_parallel import connect, through_experts
from jaxprec.ops.routing import Routing, routing_of
from jaxprec.parallel.declarations import expert_axes


class RoutedExperts(nnx.Module):
    """Sends each token to the devices of its experts and back. No token is dropped.

    Args:
      experts: A module of `GroupedLinear(..., parallel=ExpertParallel())` layers. It is called with
        the rows, sorted by expert, and each expert's number of them.
      features: The width of a row, going in and coming out.
      top_k: How many experts a token goes to.
      capacity: The rows that a device takes in a round, as a multiple of an even load. The rest go
        in further rounds. None holds the worst case in one.
    """

    sequence_parallel = True

    def __init__(self, experts: Any, features: int, top_k: int, *, capacity: float | None = None):
        self.experts, self.features, self.top_k, self.capacity = experts, features, top_k, capacity
        kinds = {(layer.kernel.shape[0], layer.parallel) for layer in self._layers()}
        if len(kinds) != 1:
            raise InputError(
                "experts must hold GroupedLinear layers that agree in their number of groups and "
                f"in `parallel`, but it has {sorted(kinds, key=str)}."
            )
        self.num_experts = kinds.pop()[0]

    def __call__(
        self,
        x: Float[Array, "B T width"],
        chosen: Int[Array, "B T k"],
        weights: Float[Array, "B T k"],
    ) -> Any:
        """Each token's sum of its chosen experts' outputs, weighted, in the weights' dtype."""
        return self.apply_routing(x, routing_of(chosen, weights, self.num_experts))[0]

    def apply_routing(self, x: Array, routing: Routing) -> tuple[Array, Routing]:
        def experts(rows: Array, sizes: Array) -> Array:
            # Unsigned, so that `grouped_dot` spends no pass on marking a negative size.
            return self.experts(rows, sizes.astype(jnp.uint32))

        axes = getattr(self._layers()[0].kernel.get_value(), "expert_axes", ())
        return through_experts(x, routing, experts, axes, self.capacity)

    def prepare_step(self, mesh: Mesh, tokens: int) -> None:
        if self._layers()[0].parallel:
            sizes = {"width": self.features, "experts": self.num_experts, "top_k": self.top_k}
            axes = expert_axes(mesh, self.num_experts)
            connect(mesh, axes, tokens=tokens, capacity=self.capacity, **sizes)

    def _layers(self) -> list[GroupedLinear]:
        return [x for _, x in nnx.iter_modules(self.experts) if isinstance(x, GroupedLinear)]

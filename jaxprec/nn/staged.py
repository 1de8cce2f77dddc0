"""What stands in for a stack's layers while a pipeline's step is traced."""

from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

from jaxprec.errors import InputError
from jaxprec.ops.assumptions import assume, is_optimistic, noting_assumptions

Edge = Literal["input", "output", "side", "sides"]
"""A layer's x going in and coming out, its side output, and those of all the layers of its kind."""
EDGE_NAME = "jaxprec_stage"


def cannot_cut(reason: str, fix: str) -> InputError:
    return InputError(
        f"mesh.pipeline cannot split this model and task, since {reason}. {fix}, or give the "
        "pipeline's devices to mesh.fsdp."
    )


class Staged(nnx.Module):
    """One layer of each kind. It calls each once, and names the edges at which the trace is cut.

    Attributes:
      body: In a working copy their variables are stacked, unless the kind is `tied`.
      rows: For each kind, the layer that each row of the stack stands for, or None.
      tied: The kinds that share a variable with something else, and so are on every stage.
    """

    def __init__(
        self, body: nnx.List, rows: tuple[tuple[int | None, ...], ...], tied: tuple[int, ...] = ()
    ):
        self.body, self.rows, self.tied = body, rows, tied

    @property
    def layer_count(self) -> int:
        return len({index for rows in self.rows for index in rows} - {None})

    def apply(self, call: Callable[[Any, Any], tuple[Any, Any]], x: Any) -> tuple[Any, list[Any]]:
        """The last x, and each layer's side output. They are right only once the trace is cut."""
        sides = {}
        for kind, (layer, rows) in enumerate(zip(self.body, self.rows, strict=True)):
            with noting_assumptions(is_optimistic()) as assumed:
                x, side = call(layer, _named(x, kind, "input"))
            x = _named(x, kind, "output")
            leaves, shape = jax.tree.flatten(_named((side, assumed.failed()), kind, "side"))
            stacks = [jnp.broadcast_to(leaf, (len(rows), *jnp.shape(leaf))) for leaf in leaves]
            columns = [jnp.unstack(stack) for stack in _named(stacks, kind, "sides")]
            for row, index in enumerate(rows):
                if index is not None:
                    sides[index] = jax.tree.unflatten(shape, [own[row] for own in columns])
        if failures := [failed for _, failed in sides.values() if failed is not None]:
            assume(~jnp.stack(failures))
        return x, [sides[index][0] for index in sorted(sides)]


def _named(tree: Any, kind: int, edge: Edge) -> Any:
    leaves, shape = jax.tree.flatten(tree)
    names = (f"{EDGE_NAME} {kind} {edge} {at}" for at in range(len(leaves)))
    return jax.tree.unflatten(shape, list(map(checkpoint_name, leaves, names)))

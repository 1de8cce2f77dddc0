"""Asynchronous orbax checkpoints: the newest few, and the best."""

import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
from flax import traverse_util

from jaxprec.errors import InputError
from jaxprec.train.report import say
from jaxprec.train.state import TrainState, Tree, tree_path

Leaves = dict[tuple[str, ...], Any]
_UNPADDED = "unpadded_shapes"


class Checkpoints:
    """On disk a state is nested dicts of arrays, named by path. No Python class is stored.

    An array that its mesh padded is stored so, with its own shape in the step's metadata.

    Args:
      trim: Takes the padding off a state.
    """

    def __init__(self, folder: Path, keep: int, trim: Callable[[TrainState], TrainState]):
        self._trim = trim
        policies = ocp.checkpoint_managers
        best = policies.BestN(
            get_metric_fn=_eval_loss, reverse=True, n=1, keep_checkpoints_without_metrics=False
        )
        options = ocp.CheckpointManagerOptions(
            preservation_policy=policies.AnyPreservationPolicy([policies.LatestN(n=keep), best]),
            # Without a `best_fn`, orbax does not store the metrics.
            best_fn=_eval_loss,
            best_mode="min",
            cleanup_tmp_directories=True,
        )
        self._manager = ocp.CheckpointManager(
            folder, options=options, item_handlers=ocp.StandardCheckpointHandler()
        )
        steps = self._manager.all_steps()
        self.latest_step: int | None = max(steps, default=None)
        self._best_loss = min(
            (_eval_loss(self._manager.metrics(s)) for s in steps), default=math.inf
        )

    def is_best(self, eval_loss: float | None) -> bool:
        return eval_loss is not None and eval_loss < self._best_loss

    def save(self, step: int, state: TrainState, eval_loss: float | None) -> None:
        """Returns once the arrays are copied; the writing goes on beside training."""
        metrics = {}
        if eval_loss is not None and math.isfinite(eval_loss):
            metrics, self._best_loss = {"eval_loss": eval_loss}, min(eval_loss, self._best_loss)
        arrays = _leaves(bits := _keys_to_bits(state))
        own = _leaves(jax.eval_shape(self._trim, bits))
        padded = {
            "/".join(at): list(x.shape) for at, x in own.items() if x.shape != arrays[at].shape
        }
        args = ocp.args.StandardSave(traverse_util.unflatten_dict(arrays))
        metadata = {_UNPADDED: padded}
        self._manager.save(step, args=args, metrics=metrics, force=True, custom_metadata=metadata)
        self.latest_step = step

    def restore(self, like: TrainState) -> TrainState:
        """The newest checkpoint, sharded as `like`, whatever mesh wrote it."""
        where = self._manager.directory / str(self.latest_step)
        bits = jax.eval_shape(_keys_to_bits, like)
        wanted, placed = _leaves(bits), _leaves(like)
        try:
            stored = _leaves(self._manager.item_metadata(self.latest_step).tree)
            _check_fit(_unpadded(stored, where), _leaves(jax.eval_shape(self._trim, bits)), where)
            # Read in the stored dtypes: orbax would cast to the template's without a word.
            template = {
                path: jax.ShapeDtypeStruct(
                    wanted[path].shape, x.dtype, sharding=placed[path].sharding
                )
                for path, x in stored.items()
            }
            # Not strict, so that one mesh's padding is cut off and another's is added.
            args = ocp.args.StandardRestore(traverse_util.unflatten_dict(template), strict=False)
            arrays = _leaves(self._manager.restore(self.latest_step, args=args))
        except InputError:
            raise
        except Exception as error:  # Orbax and TensorStore raise plain Exceptions.
            fix = "Move it out of the run folder to resume from the one before."
            raise _unreadable(where, error, fix) from error
        leaves = [arrays[path].astype(x.dtype) for path, x in wanted.items()]
        return jax.tree.map(
            _bits_to_key, jax.tree.unflatten(jax.tree.structure(like), leaves), like
        )

    def close(self) -> None:
        """Waits for the last save."""
        self._manager.close()


def held_out_losses(folder: Path) -> dict[int, float]:
    """For each saved step; infinite if it was not evaluated. Safe while a job writes there."""
    options = ocp.CheckpointManagerOptions(read_only=True, best_fn=_eval_loss)
    with ocp.CheckpointManager(folder, options=options) as manager:
        return {step: _eval_loss(manager.metrics(step)) for step in sorted(manager.all_steps())}


def read_model(where: Path, params: Tree, variables: Tree) -> tuple[Tree, Tree]:
    """One checkpoint's values for those two trees, in host memory and without the optimizer."""
    like = {"params": params, "variables": variables}
    wanted = _leaves(like)
    try:
        with ocp.PyTreeCheckpointer() as reader:
            stored = _leaves(reader.metadata(where / "default").item_metadata.tree)
            stored = {path: x for path, x in stored.items() if path[0] in like}
            _check_fit(_unpadded(stored, where), wanted, where)
            template = traverse_util.unflatten_dict(wanted)
            on_host = jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), template)
            args = ocp.args.PyTreeRestore(template, restore_args=on_host, partial_restore=True)
            arrays = _leaves(reader.restore(where / "default", args=args))
    except InputError:
        raise
    except Exception as error:
        raise _unreadable(where, error, "Choose another step.") from error
    leaves = [arrays[path][tuple(map(slice, x.shape))] for path, x in wanted.items()]
    tree = jax.tree.unflatten(jax.tree.structure(like), leaves)
    return tree["params"], tree["variables"]


def _unpadded(stored: Leaves, where: Any) -> Leaves:
    metadata = json.loads((where / "_CHECKPOINT_METADATA").read_text()).get("custom_metadata")
    shapes = (metadata or {}).get(_UNPADDED, {})
    return {
        path: jax.ShapeDtypeStruct(shapes.get("/".join(path), x.shape), x.dtype)
        for path, x in stored.items()
    }


def _unreadable(where: Any, error: Exception, fix: str) -> InputError:
    return InputError(f"The checkpoint {where} cannot be read ({str(error)[:200]}). {fix}")


def _eval_loss(metrics: dict[str, float] | None) -> float:
    return (metrics or {}).get("eval_loss", math.inf)


def _leaves(tree: Any) -> Leaves:
    return {tree_path(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def _is_key(x: Any) -> bool:
    return bool(jnp.issubdtype(x.dtype, jax.dtypes.prng_key))


def _keys_to_bits(state: TrainState) -> TrainState:
    return jax.tree.map(lambda x: jax.random.key_data(x) if _is_key(x) else x, state)


def _bits_to_key(x: jax.Array, like: Any) -> jax.Array:
    return jax.random.wrap_key_data(x, dtype=like.dtype) if _is_key(like) else x


def _check_fit(stored: Leaves, wanted: Leaves, where: Any) -> None:
    def shape(leaves: Leaves, path: tuple[str, ...]) -> str:
        return f"has shape {tuple(leaves[path].shape)}" if path in leaves else "is absent"

    for path in wanted | stored:
        if shape(stored, path) != shape(wanted, path):
            raise InputError(
                f"The checkpoint {where} is of another model or optimizer: {'/'.join(path)} "
                f"{shape(stored, path)} there and {shape(wanted, path)} here. "
                "Undo that change, or set run_dir to a new folder."
            )
    if recast := [path for path in wanted if stored[path].dtype != wanted[path].dtype]:
        first = recast[0]
        say(
            f"warning: converting {len(recast)} stored array(s) to this run's dtypes, such as "
            f"{'/'.join(first)} from {stored[first].dtype} to {wanted[first].dtype}"
        )

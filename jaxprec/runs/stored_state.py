"""What one checkpoint holds: a pytree, as nested dicts of arrays. No Python class is stored.

Its metadata has a `Summary`, a checksum of each array, and the unpadded shape of each array that
its mesh padded. Arrays under a top-level "params" must be finite. The scalars under a top-level
"spikes" are in the metadata too, and are 0 in a checkpoint that has none.
"""

import contextlib
import itertools
import json
import math
from collections.abc import Callable, Container
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import tensorstore as ts
from flax import traverse_util

from jaxprec.errors import InputError, TrainingError
from jaxprec.parallel.hosts import any_process, failing_together
from jaxprec.runs import checksums, migrations
from jaxprec.runs.checkpoint_files import Damaged, read_metadata, reading
from jaxprec.sharding.trees import Tree, tree_path
from jaxprec.stderr import say

Leaves = dict[tuple[str, ...], Any]
Trim = Callable[[Any], Any]
"""Takes the padding off a tree."""
_SCALARS = "spikes"


def to_stored(state: Any, trim: Trim) -> tuple[Tree, dict]:
    """The arrays to write, and the metadata that they are checked against."""
    arrays = _arrays(bits := _keys_to_bits(state))
    unpadded = _arrays(jax.eval_shape(trim, bits))
    scalars = jax.device_get({at[-1]: x for at, x in _leaves(bits).items() if at not in arrays})
    if name := _first_non_finite(arrays):
        raise TrainingError(f"{name} is not finite, so it is not saved. Check the initial weights.")
    metadata = {
        "ordered_checksums": _by_name(
            {at: checksums.on_device(arrays[at], x.shape) for at, x in unpadded.items()}
        ),
        "unpadded_shapes": {
            "/".join(at): list(x.shape) for at, x in unpadded.items() if x.shape != arrays[at].shape
        },
        _SCALARS: {name: x.item() for name, x in scalars.items()},
    }
    return traverse_util.unflatten_dict(arrays), metadata


def restore(where: Path, like: Any, trim: Trim, in_flight: int) -> Any:
    """The tree, verified and sharded as `like`, whatever mesh wrote it. All processes call this.

    About `in_flight` bytes are read at a time.
    """
    bits = jax.eval_shape(_keys_to_bits, like)
    placed, unpadded = _leaves(like), _arrays(jax.eval_shape(trim, bits))
    wanted = {at: x.update(sharding=placed[at].sharding) for at, x in _leaves(bits).items()}
    damage = None
    with failing_together():
        try:
            stored = StoredCheckpoint(where)
            outdated = migrations.outdated_arrays(stored.shapes, unpadded) if stored.is_old else {}
            stored.check_fit(unpadded | outdated)
            arrays = stored.read(wanted | migrations.replicated(outdated, wanted), in_flight)
        except Damaged as error:
            damage = error
    # Each process reads only its own shards, and all must resume from one step.
    if any_process(damage is not None):
        raise damage or Damaged(f"The checkpoint {where} cannot be read by another process.")
    checksum = migrations.checksum_on_device if stored.is_old else checksums.on_device
    stored.verify({at: checksum(arrays[at], x.shape) for at, x in stored.shapes.items()})
    if name := _first_non_finite(arrays):
        raise Damaged(f"The checkpoint {where} is of no use: {name} is not finite.")
    for at in outdated.keys() & wanted.keys():
        arrays[at] = migrations.repadded(arrays[at], unpadded[at].shape, wanted[at])
    for at, x in wanted.items():
        if at[0] == _SCALARS:
            arrays[at] = jax.device_put(
                np.array(stored.scalars.get(at[-1], 0), x.dtype), x.sharding
            )
    if recast := [at for at in wanted if arrays[at].dtype != wanted[at].dtype]:
        say(
            f"warning: converting {len(recast)} stored array(s) to this run's dtypes, such as "
            f"{'/'.join(recast[0])} from {arrays[recast[0]].dtype} to {wanted[recast[0]].dtype}"
        )
    leaves = [arrays[at].astype(x.dtype) for at, x in wanted.items()]
    return jax.tree.map(_bits_to_key, jax.tree.unflatten(jax.tree.structure(like), leaves), like)


class StoredCheckpoint:
    """One checkpoint's folder. No method waits for another process, so one may fail alone.

    Attributes:
      shapes: Each array's dtype and unpadded shape.
      scalars: Those that the metadata holds in place of arrays.
      is_old: Whether it is of run format 1.
    """

    def __init__(self, where: Path):
        self._where = where
        with reading(where), contextlib.closing(ocp.StandardCheckpointHandler()) as reader:
            # In orbax's other layout an array's name is a path, which could lead anywhere.
            in_one_store = json.loads((where / "_METADATA").read_bytes())["use_ocdbt"] is True
            if not (in_one_store and (where / "manifest.ocdbt").read_bytes()):
                raise ValueError("its arrays are not in an OCDBT store")
            metadata, self._written = read_metadata(where), _leaves(reader.metadata(where).tree)
            self.is_old = migrations.is_old_checkpoint(metadata)
            self._checksums = metadata["checksums" if self.is_old else "ordered_checksums"]
            self.scalars = {name: float(x) for name, x in metadata.get(_SCALARS, {}).items()}
            unpadded = metadata["unpadded_shapes"]
            self.shapes = {
                at: jax.ShapeDtypeStruct(unpadded.get("/".join(at), x.shape), x.dtype)
                for at, x in self._written.items()
            }

    def read(self, wanted: Leaves, in_flight: int) -> Leaves:
        """Every array, with the wanted shape and sharding and its stored dtype. Not verified."""
        with reading(self._where):
            # Orbax would cast to the template's dtypes without a word.
            template = {at: wanted[at].update(dtype=x.dtype) for at, x in self.shapes.items()}
            largest = max(_bytes_read(self._written[at], x) for at, x in template.items())
            # Not strict, so that one mesh's padding is trimmed and another's is added.
            args = ocp.args.StandardRestore(traverse_util.unflatten_dict(template), strict=False)
            # Orbax refuses a read that is not below its limit.
            limit = max(in_flight, 2 * largest) / 1e9
            reader = ocp.StandardCheckpointHandler(restore_concurrent_gb=limit)
            with contextlib.closing(reader):
                return _leaves(reader.restore(self._where, args=args))

    def read_on_host(self, like: Tree) -> Tree:
        """Just the top-level entries that `like` has, verified and unpadded, as NumPy arrays."""
        self.check_fit(wanted := _leaves(like), like.keys())
        with reading(self._where), contextlib.closing(ocp.PyTreeCheckpointHandler()) as reader:
            template = traverse_util.unflatten_dict(wanted)
            on_host = jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), template)
            args = ocp.args.PyTreeRestore(template, restore_args=on_host, partial_restore=True)
            read = _leaves(reader.restore(self._where, args=args))
        arrays = {at: np.asarray(read[at][tuple(map(slice, x.shape))]) for at, x in wanted.items()}
        checksum = migrations.checksum_on_host if self.is_old else checksums.on_host
        self.verify({at: checksum(x) for at, x in arrays.items()})
        return jax.tree.unflatten(jax.tree.structure(like), arrays.values())

    def read_back(self, process: int, processes: int) -> Leaves:
        """This process's terms of the checksums, from the disk and a chunk at a time."""
        with reading(self._where):
            files = {"driver": "file", "path": f"{self._where}/"}
            store = ts.KvStore.open({"driver": "ocdbt", "base": files}).result()
            terms, turns = dict.fromkeys(self.shapes, 0), itertools.cycle(range(processes))
            for at, x in sorted(self.shapes.items()):
                name, chunk = self._written[at].name, self._written[at].storage.chunk_shape
                array = ts.open({"driver": "zarr"}, kvstore=store / f"{name}/").result()
                for corner in itertools.product(*map(range, [0] * x.ndim, x.shape, chunk)):
                    if next(turns) == process:
                        ends = np.minimum(np.add(corner, chunk), x.shape).tolist()
                        block = array[tuple(map(slice, corner, ends))].read().result()
                        terms[at] = (terms[at] + checksums.on_host(block, corner, x.shape)) % 2**32
        return terms

    def verify(self, found: Leaves) -> None:
        found_by_name, where = _by_name(found), self._where
        with reading(where):
            for name, checksum in found_by_name.items():
                if checksum != self._checksums[name]:
                    raise Damaged(f"The checkpoint {where} is damaged: {name} fails its checksum.")

    def check_fit(self, wanted: Leaves, entries: Container[str] | None = None) -> None:
        """Refuse other names or shapes: under these top-level entries, or else anywhere."""

        def shape(leaves: Leaves, at: tuple[str, ...]) -> str:
            return f"has shape {tuple(leaves[at].shape)}" if at in leaves else "is absent"

        for at in wanted | self.shapes:
            there, here = shape(self.shapes, at), shape(wanted, at)
            if there != here and (entries is None or at[0] in entries):
                raise InputError(
                    f"The checkpoint {self._where} is of another model or optimizer: "
                    f"{'/'.join(at)} {there} there and {here} here. "
                    "Undo that change, or start afresh in a new run_dir."
                )


def _bytes_read(written: Any, wanted: jax.ShapeDtypeStruct) -> int:
    """The most for one shard: chunks are read whole, and are the writer's shards."""
    shard = wanted.sharding.shard_shape(wanted.shape)
    spans = (
        chunk * min(-(-size // chunk), -(-own // chunk) + (own % chunk > 0))
        for size, chunk, own in zip(written.shape, written.storage.chunk_shape, shard, strict=True)
    )
    return math.prod(spans) * wanted.dtype.itemsize


def _by_name(sums: Leaves) -> dict[str, int]:
    return {"/".join(at): int(x) for at, x in jax.device_get(sums).items()}


@jax.jit
def _is_finite(x: jax.Array) -> jax.Array:
    return jnp.isfinite(x).all()


def _first_non_finite(arrays: Leaves) -> str | None:
    """Among the parameters. A variable, such as a mask, may be infinite on purpose."""
    finite = _by_name({at: _is_finite(x) for at, x in arrays.items() if at[0] == "params"})
    return next((name for name in finite if not finite[name]), None)


def _leaves(tree: Any) -> Leaves:
    return {tree_path(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def _arrays(tree: Any) -> Leaves:
    return {at: leaf for at, leaf in _leaves(tree).items() if at[0] != _SCALARS}


def _is_key(x: Any) -> bool:
    return bool(jnp.issubdtype(x.dtype, jax.dtypes.prng_key))


def _keys_to_bits(state: Any) -> Any:
    return jax.tree.map(lambda x: jax.random.key_data(x) if _is_key(x) else x, state)


def _bits_to_key(x: jax.Array, like: Any) -> jax.Array:
    return jax.random.wrap_key_data(x, dtype=like.dtype) if _is_key(like) else x

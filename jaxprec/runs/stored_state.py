"""What one checkpoint holds: nested dicts of arrays, named by path. No Python class is stored.

Its metadata has a `Summary`, a checksum of each array, and the own shape of each array that
is stored as its mesh padded it. Reading waits for no other process, so one may fail alone.
"""

import contextlib
import itertools
import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import tensorstore as ts
from flax import traverse_util

from jaxprec.errors import InputError, TrainingError
from jaxprec.runs import checksums, orbax_handlers
from jaxprec.runs.checkpoint_files import Damaged, read_metadata, reading
from jaxprec.runs.state import TrainState
from jaxprec.sharding.trees import Tree, tree_path
from jaxprec.stderr import say

Leaves = dict[tuple[str, ...], Any]
Trim = Callable[[TrainState], TrainState]
"""Takes the padding off a state."""


def to_stored(state: TrainState, trim: Trim) -> tuple[Tree, dict]:
    """The arrays to write, and the metadata that they are checked against."""
    arrays = _leaves(bits := _keys_to_bits(state))
    own = _leaves(jax.eval_shape(trim, bits))
    if name := _first_non_finite(arrays):
        raise TrainingError(f"{name} is not finite, so it is not saved. Check the initial weights.")
    metadata = {
        "ordered_checksums": _by_name(
            {at: checksums.on_device(arrays[at], x.shape) for at, x in own.items()}
        ),
        "unpadded_shapes": {
            "/".join(at): list(x.shape) for at, x in own.items() if x.shape != arrays[at].shape
        },
    }
    return traverse_util.unflatten_dict(arrays), metadata


def read_arrays(where: Path, like: TrainState, trim: Trim, in_flight: int) -> Leaves:
    """In their stored dtypes and sharded as `like`, whatever mesh wrote them. Not yet verified.

    About `in_flight` bytes are read at a time.
    """
    bits = jax.eval_shape(_keys_to_bits, like)
    wanted, placed = _leaves(bits), _leaves(like)
    with reading(where), contextlib.closing(ocp.StandardCheckpointHandler()) as reader:
        stored = _listing(where, reader)
        own = _leaves(jax.eval_shape(trim, bits))
        outdated = _outdated(where, stored, own)
        _check_fit(stored, own | outdated, where)
        # Orbax would cast to the template's dtypes without a word.
        template = {
            path: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=like.step.sharding)
            if path in outdated
            else jax.ShapeDtypeStruct(wanted[path].shape, x.dtype, sharding=placed[path].sharding)
            for path, x in stored.items()
        }
        written = _leaves(reader.metadata(where).tree)
        largest = max(_bytes_read(written[path], x) for path, x in template.items())
    # Orbax refuses a read that is not below its limit.
    bounded = orbax_handlers.reader(max(in_flight, 2 * largest))
    with reading(where), contextlib.closing(bounded):
        # Not strict, so that one mesh's padding is cut off and another's is added.
        args = ocp.args.StandardRestore(traverse_util.unflatten_dict(template), strict=False)
        return _leaves(bounded.restore(where, args=args))


def to_state(where: Path, arrays: Leaves, like: TrainState, trim: Trim) -> TrainState:
    """Verifies what `read_arrays` gave. All processes call this, and reach the same verdict."""
    bits = jax.eval_shape(_keys_to_bits, like)
    own = _leaves(jax.eval_shape(trim, bits))
    with reading(where), contextlib.closing(ocp.StandardCheckpointHandler()) as reader:
        outdated = _outdated(where, _listing(where, reader), own)
    checksum = checksums.on_device if _is_ordered(where) else _unordered_on_device
    verify(
        where, _by_name({at: checksum(arrays[at], x.shape) for at, x in (own | outdated).items()})
    )
    if name := _first_non_finite(arrays):
        raise Damaged(f"The checkpoint {where} is of no use: {name} is not finite.")
    wanted, placed = _leaves(bits), _leaves(like)
    for at in outdated.keys() & wanted.keys():
        corner = np.asarray(arrays[at])[tuple(map(slice, own[at].shape))]
        padding = [(0, more) for more in np.subtract(wanted[at].shape, corner.shape)]
        arrays[at] = jax.device_put(np.pad(corner, padding), placed[at].sharding)
    _warn_of_casts(arrays, wanted)
    leaves = [arrays[path].astype(x.dtype) for path, x in wanted.items()]
    return jax.tree.map(_bits_to_key, jax.tree.unflatten(jax.tree.structure(like), leaves), like)


def read_model(where: Path, params: Tree, variables: Tree) -> tuple[Tree, Tree]:
    """The checkpoint's values for those two trees, in host memory and without the optimizer."""
    like = {"params": params, "variables": variables}
    wanted = _leaves(like)
    with reading(where), contextlib.closing(ocp.PyTreeCheckpointHandler()) as reader:
        stored = {path: x for path, x in _listing(where, reader).items() if path[0] in like}
        _check_fit(stored, wanted, where)
        template = traverse_util.unflatten_dict(wanted)
        on_host = jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), template)
        args = ocp.args.PyTreeRestore(template, restore_args=on_host, partial_restore=True)
        padded = _leaves(reader.restore(where, args=args))
    arrays = {at: np.asarray(padded[at][tuple(map(slice, x.shape))]) for at, x in wanted.items()}
    checksum = checksums.on_host if _is_ordered(where) else checksums.unordered
    verify(where, _by_name({at: checksum(x) for at, x in arrays.items()}))
    tree = jax.tree.unflatten(jax.tree.structure(like), arrays.values())
    return tree["params"], tree["variables"]


def read_back(where: Path, process: int, processes: int) -> dict[str, int]:
    """This process's terms of the checksums, from the disk and a chunk at a time."""
    with reading(where), contextlib.closing(ocp.StandardCheckpointHandler()) as reader:
        own, written = _listing(where, reader), _leaves(reader.metadata(where).tree)
        files = {"driver": "file", "path": f"{where}/"}
        store = ts.KvStore.open({"driver": "ocdbt", "base": files}).result()
        terms, turns = dict.fromkeys(own, 0), itertools.cycle(range(processes))
        for at, x in sorted(own.items()):
            array = ts.open({"driver": "zarr"}, kvstore=store / f"{written[at].name}/").result()
            chunk = written[at].storage.chunk_shape
            for corner in itertools.product(*map(range, [0] * x.ndim, x.shape, chunk)):
                if next(turns) == process:
                    ends = np.minimum(np.add(corner, chunk), x.shape).tolist()
                    block = array[tuple(map(slice, corner, ends))].read().result()
                    terms[at] = (terms[at] + checksums.on_host(block, corner, x.shape)) % 2**32
    return _by_name(terms)


def verify(where: Path, found: dict[str, int]) -> None:
    with reading(where):
        written = read_metadata(where)["ordered_checksums" if _is_ordered(where) else "checksums"]
        for name, checksum in found.items():
            if checksum != written[name]:
                raise Damaged(f"The checkpoint {where} is damaged: {name} fails its checksum.")


def _listing(where: Path, reader: Any) -> Leaves:
    """Each array's dtype and its own shape."""
    # In orbax's other layout an array's name is a path, which could lead anywhere.
    in_one_store = json.loads((where / "_METADATA").read_bytes())["use_ocdbt"] is True
    if not (in_one_store and (where / "manifest.ocdbt").read_bytes()):
        raise ValueError("its arrays are not in an OCDBT store")
    shapes = read_metadata(where)["unpadded_shapes"]
    return {
        path: jax.ShapeDtypeStruct(shapes.get("/".join(path), x.shape), x.dtype)
        for path, x in _leaves(reader.metadata(where).tree).items()
    }


def _bytes_read(written: Any, wanted: jax.ShapeDtypeStruct) -> int:
    """The most for one shard: chunks are read whole, and are the writer's shards."""
    shard = wanted.sharding.shard_shape(wanted.shape)
    spans = (
        chunk * min(-(-size // chunk), -(-own // chunk) + (own % chunk > 0))
        for size, chunk, own in zip(written.shape, written.storage.chunk_shape, shard, strict=True)
    )
    return math.prod(spans) * wanted.dtype.itemsize


def _outdated(where: Path, stored: Leaves, own: Leaves) -> Leaves:
    """What only run format 1 has of an optimizer's state: statistics of the rows that a mesh had
    padded, as Adafactor's, and a `seed` among AdamW's injected hyperparameters."""

    def is_outdated(at: tuple[str, ...], shape: tuple[int, ...]) -> bool:
        if at not in own:
            return at[-2:] == ("hyperparams", "seed")
        more = np.subtract(shape, own[at].shape) if len(shape) == own[at].ndim else np.zeros(1)
        return bool(more.any() and more.min() >= 0)

    found = {at: x for at, x in stored.items() if at[0] == "optimizer" and is_outdated(at, x.shape)}
    return {} if _is_ordered(where) else found


def _is_ordered(where: Path) -> bool:
    with reading(where):
        return "ordered_checksums" in read_metadata(where)


@jax.jit(static_argnums=1)
def _unordered_on_device(x: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    return checksums.unordered(x[tuple(map(slice, shape))])


def _by_name(sums: Leaves) -> dict[str, int]:
    return {"/".join(at): int(x) for at, x in jax.device_get(sums).items()}


@jax.jit
def _is_finite(x: jax.Array) -> jax.Array:
    return jnp.isfinite(x).all()


def _first_non_finite(arrays: Leaves) -> str | None:
    """Among the parameters. A variable, such as a mask, may be infinite on purpose."""
    finite = _by_name({at: _is_finite(x) for at, x in arrays.items() if at[0] == "params"})
    return next((name for name in finite if not finite[name]), None)


def _check_fit(stored: Leaves, wanted: Leaves, where: Path) -> None:
    def shape(leaves: Leaves, path: tuple[str, ...]) -> str:
        return f"has shape {tuple(leaves[path].shape)}" if path in leaves else "is absent"

    for path in wanted | stored:
        if shape(stored, path) != shape(wanted, path):
            raise InputError(
                f"The checkpoint {where} is of another model or optimizer: {'/'.join(path)} "
                f"{shape(stored, path)} there and {shape(wanted, path)} here. "
                "Undo that change, or set run_dir to a new folder."
            )


def _warn_of_casts(stored: Leaves, wanted: Leaves) -> None:
    if recast := [path for path in wanted if stored[path].dtype != wanted[path].dtype]:
        first = recast[0]
        say(
            f"warning: converting {len(recast)} stored array(s) to this run's dtypes, such as "
            f"{'/'.join(first)} from {stored[first].dtype} to {wanted[first].dtype}"
        )


def _leaves(tree: Any) -> Leaves:
    return {tree_path(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def _is_key(x: Any) -> bool:
    return bool(jnp.issubdtype(x.dtype, jax.dtypes.prng_key))


def _keys_to_bits(state: TrainState) -> TrainState:
    return jax.tree.map(lambda x: jax.random.key_data(x) if _is_key(x) else x, state)


def _bits_to_key(x: jax.Array, like: Any) -> jax.Array:
    return jax.random.wrap_key_data(x, dtype=like.dtype) if _is_key(like) else x

"""Forward passes over a stream of rows of any lengths, on a mesh."""

import collections
import functools
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxprec.checks.before_training import checking_gpu_kernels
from jaxprec.checks.harness import Harness
from jaxprec.convert import formats_of
from jaxprec.data.sequences.packing import IGNORED
from jaxprec.parallel.mesh import Role, count_devices, knowing_domains, size_of
from jaxprec.sharding.gradients import has_racing_loops
from jaxprec.sharding.layout import Layout
from jaxprec.sharding.trees import Tree, split_model
from jaxprec.sharding.working_copy import WorkingCopy

Readout = Callable[[Any, Array, Array, Array], Array]
"""From a model and a device's shard of ids, segment ids and labels: a result for each row.

It is part of the compiled program's key, so equal ones must compare equal.
"""

_SHORTEST = 64
_BATCHES_AHEAD = 2
"""The devices work on so many while the one before is read, and the next is made."""
# Scanned layers compile once, but a device then holds their weights twice.
_MOST_BYTES_SCANNED = 4 << 30


class Row(NamedTuple):
    """`labels` has an entry for each of `ids`, for `fn` to read. Padding gets a negative one."""

    owner: Any
    fn: Readout
    ids: np.ndarray
    labels: np.ndarray


def whole(model: Any, x: Array) -> Array:
    """In a `Readout`: whole sequences, from this device's shard of them."""
    return model.cp_group.including(model.tp_group).gather_sequence(x)


class Forward:
    """A model's weights, sharded as in training. In a job, every process gives the same rows.

    Args:
      batch_tokens: About how many tokens a device takes at once. Where a scale spans a whole
        tensor, it takes one row at a time, so that no row's result depends on another row.
    """

    def __init__(self, model: Any, mesh: Mesh, *, batch_tokens: int):
        self._layout = layout = Layout(model, mesh, whole_batches=True)
        self._row_shards = count_devices(mesh, layout.row_axes)
        self._sequence_shards = count_devices(mesh, layout.sequence_axes)
        is_shared = any(format.has_tensor_scale for format in formats_of(model))
        self._batch_tokens = 1 if is_shared else batch_tokens * self._sequence_shards
        self._abstract = nnx.eval_shape(lambda model: model, model)
        # A readout may stop at any layer, so the working copy keeps them apart.
        self._abstract.layers.scan = False
        arrays = split_model(model)
        shards = size_of(mesh.shape, Role.WEIGHTS)
        is_small = sum(x.nbytes for x in jax.tree.leaves(arrays)) <= _MOST_BYTES_SCANNED * shards
        self._scans = is_small and not (shards > 1 and has_racing_loops(mesh))
        self._arrays = jax.device_put(arrays, layout.shardings(arrays))
        self._tokens = P(layout.row_axes or None, layout.sequence_axes or None)
        self._run = jax.jit(self._on_mesh, static_argnums=0, out_shardings=NamedSharding(mesh, P()))
        self._programs: dict[tuple[Readout, int], Callable[..., Array]] = {}

    def __call__(self, rows: Iterable[Row], longest: int) -> Iterator[tuple[Row, np.ndarray]]:
        """Each row with its result, in any order. Rows are padded to no more than `longest`."""
        mesh, running = self._layout.mesh, collections.deque[tuple[list[Row], Future]]()
        is_one_cpu = mesh.size == 1 and mesh.devices.flat[0].platform == "cpu"
        with ThreadPoolExecutor(_BATCHES_AHEAD) as pool:
            for (fn, length), batch in self._batches(rows, longest):
                call = self._call(fn, batch, length)
                # XLA:CPU keeps its cores busier with a program from each of two threads. But
                # several devices must all start theirs in one order.
                running.append((batch, pool.submit(_fetch, call if is_one_cpu else call())))
                if len(running) > _BATCHES_AHEAD:
                    yield from _paired(*running.popleft())
            for batch, results in running:
                yield from _paired(batch, results)

    def _batches(
        self, rows: Iterable[Row], longest: int
    ) -> Iterator[tuple[tuple[Readout, int], list[Row]]]:
        waiting: dict[tuple[Readout, int], list[Row]] = collections.defaultdict(list)
        for row in rows:
            length = max(min(_bucket(len(row.ids)), longest), len(row.ids))
            key = row.fn, length + -length % self._sequence_shards
            waiting[key].append(row)
            if len(waiting[key]) == self._batch_size(key[1]):
                yield key, waiting.pop(key)
        yield from waiting.items()

    def _batch_size(self, length: int) -> int:
        return max(self._batch_tokens // length, 1) * self._row_shards

    def _call(self, fn: Readout, rows: list[Row], length: int) -> Callable[[], Array]:
        mesh, shape = self._layout.mesh, (self._batch_size(length), length)
        ids, segments, labels = (np.full(shape, fill, np.int32) for fill in (0, 0, IGNORED))
        for index, row in enumerate(rows):
            at = index, slice(len(row.ids))
            ids[at], segments[at], labels[at] = row.ids, 1, row.labels
        sharding = NamedSharding(mesh, self._tokens)
        batch = [
            jax.make_array_from_process_local_data(sharding, x, shape)
            for x in (ids, segments, labels)
        ]
        # Compiled here, since another thread would not see the caller's choice of kernels.
        if (fn, length) not in self._programs:
            with checking_gpu_kernels(Harness(mesh)):
                traced = self._run.trace(fn, *self._arrays, batch)
            self._programs[fn, length] = traced.lower().compile()
        return functools.partial(self._programs[fn, length], *self._arrays, batch)

    def _on_mesh(self, fn: Readout, params: Tree, variables: Tree, batch: list[Array]) -> Array:
        layout, params = self._layout, self._layout.pad(params)
        on_devices = jax.shard_map(
            functools.partial(self._on_device, fn),
            mesh=layout.mesh,
            in_specs=(layout.specs(params), P(), self._tokens),
            out_specs=P(layout.row_axes or None),
            check_vma=False,
        )
        with knowing_domains(layout.mesh):
            return on_devices(params, variables, batch)

    def _on_device(self, fn: Readout, params: Tree, variables: Tree, batch: list[Array]) -> Array:
        nnx.update(model := nnx.clone(self._abstract), params, variables)
        model.eval()
        work = WorkingCopy(model, self._layout, jnp.float32)
        working: Any = work.model(work.values, work.variables)
        working.layers.scan = self._scans
        return fn(working, *batch)


def _bucket(length: int) -> int:
    """64, 96, 128, 192 and so on: few shapes to compile, and a fifth of padding."""
    step = 1 << max((length - 1).bit_length() - 2, 0)
    return max(length + -length % step, _SHORTEST)


def _fetch(results: Array | Callable[[], Array]) -> np.ndarray:
    return np.asarray(results() if callable(results) else results)


def _paired(rows: list[Row], results: Future) -> Iterator[tuple[Row, np.ndarray]]:
    return zip(rows, results.result(), strict=False)

"""The devices of a `shard_map`, simulated: their shards, and their collectives."""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxprec.audit.primitives import DEVICE_SUMS
from jaxprec.audit.twin.host import library_of

Device = Mapping[Any, tuple[int, int]]
"""For each manual axis, its position and the axis's size."""


def _names(axes: Any) -> tuple[Any, ...]:
    return () if axes is None else tuple(axes) if isinstance(axes, tuple | list) else (axes,)


def devices_of(params: Mapping[str, Any]) -> list[Device]:
    mesh, manual = params["mesh"], params.get("newly_manual_axes", params.get("manual_axes", ()))
    sizes = {name: mesh.shape[name] for name in mesh.axis_names if name in manual}
    places = ([(at, size) for at in range(size)] for size in sizes.values())
    return [dict(zip(sizes, place, strict=True)) for place in itertools.product(*places)]


def position(device: Device, axes: Any) -> tuple[int, int]:
    """Its index along `axes` taken together, and their size."""
    index, count = 0, 1
    for at, size in (device[name] for name in _names(axes) if name in device):
        index, count = index * size + at, count * size
    return index, count


def window(device: Device, spec: Any, shape: Sequence[int]) -> tuple[tuple[int, int], ...]:
    """Where its shard starts and stops, in each dimension that `spec` names."""
    places = zip((position(device, axes) for axes in spec.partitions), shape, strict=False)
    return tuple((at * n // count, (at + 1) * n // count) for (at, count), n in places)


def assemble(shards: Sequence[Any], devices: Sequence[Device], spec: Any, shape: Any) -> Any:
    parts: dict[tuple, dict[int, Any]] = {}
    for shard, device in zip(shards, devices, strict=True):
        addends = parts.setdefault(window(device, spec, shape), {})
        addends.setdefault(position(device, tuple(spec.unreduced))[0], shard)

    def join(windows: list[tuple], dim: int) -> Any:
        if len(windows) == 1:
            return functools.reduce(np.add, parts[windows[0]].values())
        pieces = [
            join([*group], dim + 1) for _, group in itertools.groupby(windows, lambda w: w[dim])
        ]
        return library_of(pieces[0]).concatenate(pieces, dim)

    return join(sorted(parts), 0)


def groups(params: Mapping[str, Any], devices: Sequence[Device]) -> list[list[int]]:
    """Those of `devices` that take part in one collective together, in its order."""
    axes = _names(params.get("axes", params.get("axis_name")))
    found: dict[tuple, dict[int, int]] = {}
    for index, device in enumerate(devices):
        others = tuple(place for name, place in device.items() if name not in axes)
        found.setdefault(others, {})[position(device, axes)[0]] = index
    return [
        [members[at] for at in group]
        for members in found.values()
        for group in params.get("axis_index_groups") or [sorted(members)]
    ]


def _reduce(combine: Any, p: Any, xs: Sequence[Any]) -> list[Any]:
    """One device after another, so that a narrow sum is rounded at each hop."""
    mapped = tuple(axis for axis in p.get("axes", ()) if isinstance(axis, int))
    total = functools.reduce(combine, xs)
    return [np.asarray(combine.reduce(total, mapped, xs[0].dtype) if mapped else total)] * len(xs)


def _gather(p: Any, xs: Sequence[Any]) -> list[Any]:
    library = library_of(xs[0])
    join = library.concatenate if p["tiled"] else library.stack
    return [join(xs, p["all_gather_dimension"])] * len(xs)


def _reduce_scatter(p: Any, xs: Sequence[Any]) -> list[Any]:
    shards = np.split(functools.reduce(np.add, xs), len(xs), p["scatter_dimension"])
    return shards if p["tiled"] else [shard.squeeze(p["scatter_dimension"]) for shard in shards]


def _all_to_all(p: Any, xs: Sequence[Any]) -> list[Any]:
    sent = (np.split(x, len(xs), p["split_axis"]) for x in xs)
    return [np.concatenate(received, p["concat_axis"]) for received in zip(*sent, strict=True)]


def _permute(p: Any, xs: Sequence[Any]) -> list[Any]:
    sources = {target: source for source, target in p["perm"]}
    return [xs[sources[at]] if at in sources else np.zeros_like(x) for at, x in enumerate(xs)]


COLLECTIVES: dict[str, Callable[[Any, Sequence[Any]], list[Any]]] = {
    **dict.fromkeys(DEVICE_SUMS, functools.partial(_reduce, np.add)),
    **dict.fromkeys(["all_gather", "all_gather_invariant", "all_gather_reduced"], _gather),
    **dict.fromkeys(["reduce_scatter", "unreduced_reduce_scatter"], _reduce_scatter),
    "pmax": functools.partial(_reduce, np.maximum),
    "pmin": functools.partial(_reduce, np.minimum),
    "pbroadcast": lambda p, xs: [xs[p["source"]]] * len(xs),
    "all_to_all": _all_to_all,
    "ppermute": _permute,
}
"""From the parameters and a group's operands to its results."""

"""The training mesh, and what each axis splits."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import AbstractMesh, AxisType, Mesh

from jaxprec.errors import InputError

AXES = ("data", "fsdp", "expert", "tensor")
BATCH_AXES = ("data", "fsdp", "expert")
WEIGHT_AXES = ("fsdp", "expert")


def make_mesh(
    *,
    data: int | None = None,
    fsdp: int = 1,
    expert: int = 1,
    tensor: int = 1,
    devices: Sequence[Any] | None = None,
) -> Mesh:
    """A mesh for training. Batches split over all axes, weights over `fsdp` and `expert`.

    Args:
      data: Replicas of the weights. None takes the devices that the other axes leave.
      fsdp: Shards of each weight and of its optimizer state.
      expert: Further shards of each dense weight.
      tensor: Must be 1; tensor parallelism is not implemented.
      devices: By default, all. If the axes need fewer, the first are used.
    """
    devices = jax.devices() if devices is None else list(devices)
    for axis, size in zip(AXES, (1 if data is None else data, fsdp, expert, tensor), strict=True):
        if size < 1:
            raise InputError(f"mesh.{axis} must be 1 or more, not {size}.")
    if tensor != 1:
        raise InputError(
            f"mesh.tensor must be 1, not {tensor}: tensor parallelism is not implemented. "
            "Shard the weights with mesh.fsdp."
        )
    group = fsdp * expert
    if data is None and len(devices) > group and len(devices) % group:
        raise InputError(
            f"mesh.fsdp x mesh.expert is {group}, which does not divide the {len(devices)} devices."
            " Choose a divisor, or set mesh.data to leave some devices idle."
        )
    shape = (data or max(len(devices) // group, 1), fsdp, expert, tensor)
    if (needed := math.prod(shape)) > len(devices):
        raise InputError(
            f"The mesh data={shape[0]} fsdp={fsdp} expert={expert} needs {needed} devices, but "
            f"there are {len(devices)}. Shrink it, or try it on CPU with --cpu-devices {needed}."
        )
    # Neighbours share the fastest links, so they get the inner axes, which carry the weights.
    grid = np.array(devices[:needed]).reshape(shape)
    return Mesh(grid, AXES, axis_types=(AxisType.Auto,) * len(AXES))


def split_axes(mesh: Mesh | AbstractMesh, axes: Sequence[str]) -> tuple[str, ...]:
    """Those of `axes` that hold more than one device."""
    return tuple(axis for axis in axes if mesh.shape[axis] > 1)


def count_devices(mesh: Mesh | AbstractMesh, axes: Sequence[str]) -> int:
    return math.prod(mesh.shape[axis] for axis in axes)


def describe_mesh(mesh: Mesh) -> str:
    axes = [f"{axis}={mesh.shape[axis]}" for axis in split_axes(mesh, AXES)]
    return " ".join([f"{mesh.size} x {mesh.devices.flat[0].device_kind}", *axes])


def check_mesh(mesh: Mesh) -> None:
    if mesh.axis_names != AXES or not mesh.abstract_mesh.are_all_axes_auto:
        raise InputError(
            f"Training needs a mesh with the Auto axes {AXES}, not {mesh}. "
            "Build it with jaxprec.train.make_mesh."
        )


def check_batch_size(batch_size: int, mesh: Mesh, microbatches: int) -> None:
    shards = count_devices(mesh, BATCH_AXES)
    unit = shards * microbatches
    if batch_size % unit:
        below = batch_size // unit * unit
        nearest = f"{below} or {below + unit}" if below else f"{unit}"
        raise InputError(
            f"The batch size {batch_size} does not divide among {shards} device(s) x "
            f"{microbatches} micro-batch(es). Set train.batch_size to a multiple of {unit}, "
            f"such as {nearest}."
        )

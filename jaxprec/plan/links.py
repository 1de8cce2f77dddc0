"""What a compiled collective, or a copy to or from the host, sends over each of a GPU's links."""

import dataclasses
import re
from collections.abc import Sequence
from typing import Self

import numpy as np
from jax.sharding import Mesh

from jaxprec.parallel.mesh import nvlink_domain
from jaxprec.programs.hlo import Instruction, Program

_GATHERING = {"all-gather": 1, "reduce-scatter": 1, "all-reduce": 2}
"""Each with its number of passes around a ring."""
_DIRECT = {"all-to-all", "ragged-all-to-all"}
_NCCL_EP_PREPARE = "te_ep_prepare_ffi"
NCCL_EP = {
    "te_ep_dispatch_ffi": 2,
    "te_ep_combine_ffi": 2,
    "te_ep_dispatch_bwd_ffi": 3,
    "te_ep_combine_bwd_ffi": 1,
}
"""Where the sender's own tokens are, among each one's operands and results."""


@dataclasses.dataclass(frozen=True)
class Fabric:
    """Devices are numbered as the program's partitions are.

    Attributes:
      domains: The NVLink domain of each.
      expert_group: Those among which device 0 exchanges tokens. NCCL EP does not tell XLA.
    """

    domains: Sequence[int] = (0,)
    expert_group: Sequence[int] = (0,)

    @classmethod
    def of(cls, mesh: Mesh, expert_axes: Sequence[str] = ()) -> Self:
        numbers = np.arange(mesh.size).reshape(mesh.devices.shape)
        group = numbers[tuple(slice(None) if x in expert_axes else 0 for x in mesh.axis_names)]
        return cls([nvlink_domain(device) for device in mesh.devices.flat], group.ravel().tolist())


def transfer_of(program: Program, step: Instruction, fabric: Fabric) -> dict[str, float] | None:
    """The bytes on "nvlink", "network", "to host" and "from host". None if it only computes."""
    sent: dict[str, float] | None = None
    for inner in program.inside(step):
        if (links := _transfer(program, inner, fabric)) is not None:
            sent = {k: (sent or {}).get(k, 0) + links.get(k, 0) for k in (sent or {}) | links}
    return sent


def _transfer(program: Program, step: Instruction, fabric: Fabric) -> dict[str, float] | None:
    kind, operands = step.opcode.removesuffix("-start"), program.operand_shapes(step)
    size: float = sum(shape.bytes for shape in operands)
    if kind == "custom-call" and step.target == _NCCL_EP_PREPARE:
        return direct(operands[0].bytes, fabric.expert_group, fabric)
    if kind == "custom-call" and step.target in NCCL_EP:
        # With experts evenly loaded. A token's row goes to every one of its experts.
        tokens = [*operands, *step.shapes][NCCL_EP[step.target]]
        return direct(tokens.bytes * int(step.find(r"top_k = (\d+)")), fabric.expert_group, fabric)
    if kind in _DIRECT:
        if kind == "ragged-all-to-all":
            # The larger of its two buffers has spare capacity.
            size = min(shape.bytes for shape in operands[:2])
        return direct(size, _first_group(step, fabric), fabric)
    if kind in _GATHERING:
        group = _first_group(step, fabric)
        whole = _GATHERING[kind] * size * (len(group) if kind == "all-gather" else 1)
        return ring(whole, group, fabric)
    if kind == "collective-permute":
        pairs = np.reshape(step.numbers(r"source_target_pairs=(\S+)"), (-1, 2))
        stays = all(fabric.domains[a] == fabric.domains[b] for a, b in pairs)
        return {"nvlink" if stays else "network": size}
    if kind in ("copy", "slice", "dynamic-slice", "dynamic-update-slice"):
        # An asynchronous slice lists its operands first, and an asynchronous copy its result.
        result = step.shapes[len(operands) if "slice-start" in step.opcode else 0]
        source = operands[1 if kind == "dynamic-update-slice" else 0]
        if source.on_host != result.on_host:
            return {"from host" if source.on_host else "to host": min(source.bytes, result.bytes)}
    return None


def ring(whole: float, group: Sequence[int], fabric: Fabric) -> dict[str, float]:
    """An all-gather's bytes on each link, or a reduce-scatter's."""
    near = _count_near(group, fabric)
    # What comes from another domain comes once, to one of this domain's devices.
    far = (1 - near / len(group)) / near
    return {"nvlink": whole * (1 - 1 / near), "network": whole * far}


def direct(size: float, group: Sequence[int], fabric: Fabric) -> dict[str, float]:
    """An all-to-all's bytes on each link."""
    near, each = _count_near(group, fabric), size / len(group)
    return {"nvlink": (near - 1) * each, "network": (len(group) - near) * each}


def _count_near(group: Sequence[int], fabric: Fabric) -> int:
    return sum(fabric.domains[device] == fabric.domains[group[0]] for device in group)


def _first_group(step: Instruction, fabric: Fabric) -> Sequence[int]:
    """XLA writes groups as a list, as a reshaped range, or as axes of a mesh."""
    devices = np.arange(len(fabric.domains))
    if listed := step.numbers(r"replica_groups=\{\{(.*?)\}"):
        return listed
    if counts := step.numbers(r"replica_groups=\[(.*?)\]<="):
        return _transposed(step.find(r"replica_groups=\S*<=(\S+)"))[: counts[1]].tolist()
    if not (mesh := step.find(r"replica_groups=mesh\[(.*?)\]")):
        return devices.tolist()
    if order := step.find(r"device_ids=\((\[.*?\](?:T\(.*?\))?)\)"):
        devices = _transposed(order)
    sizes = {name: int(size) for name, size in re.findall(r"'(.*?)'=(\d+)", mesh)}
    offsets, stride = np.zeros(1, int), len(devices)
    axes = step.find(r"replica_groups=mesh\[.*?\{(.*?)\}")
    for name, size in sizes.items():
        # A part of an axis is written 'name':(what precedes it)size.
        for before, part in re.findall(rf"'{re.escape(name)}'(?::\((\d+)\)(\d+))?", axes):
            count = int(part or size)
            steps = np.arange(count) * (stride // int(before or 1) // count)
            offsets = np.add.outer(offsets, steps).ravel()
        stride //= size
    return devices[offsets].tolist()


def _transposed(text: str) -> np.ndarray:
    """The range that `[4,64]T(1,0)` stands for."""
    shape, order = ([int(n) for n in re.findall(r"\d+", x)] for x in text.partition("T")[::2])
    return np.arange(np.prod(shape)).reshape(shape).transpose(order or range(len(shape))).ravel()

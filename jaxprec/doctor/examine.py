"""What `jaxprec doctor` finds once JAX has started: the devices, the kernels and the checks."""

import collections
from pathlib import Path
from typing import Any, get_args

import jax

from jaxprec.checks import suite
from jaxprec.checks.isolation import Facts
from jaxprec.checks.outcome import Check, Failed
from jaxprec.doctor.training import training_checks
from jaxprec.formats import FORMATS
from jaxprec.hardware import startup
from jaxprec.ops import kernels


def examine(scratch: Path, *, full: bool) -> tuple[Facts, list[Check]]:
    cause = startup.start_devices()
    facts = {"devices": _devices(), "kernels": _kernels(jax.devices()[0])}
    checks = [Check("devices", lambda: _require_the_gpu(cause))]
    if not full:
        return facts, [*checks, *suite.quick_checks()]
    checks += [*suite.kernel_checks(), *training_checks(scratch), *suite.timing_checks()]
    return facts, checks


def _require_the_gpu(cause: str | None) -> str:
    if cause and startup.has_gpu():
        raise Failed(f"this machine has an NVIDIA GPU, but JAX has only the CPU: {cause}")
    return f"JAX runs on the {jax.default_backend().upper()}" + (f": {cause}" if cause else "")


def _devices() -> list[dict[str, Any]]:
    kinds = collections.Counter(
        (device.device_kind, getattr(device, "compute_capability", None))
        for device in jax.devices()
    )
    runtime = " ".join(jax.devices()[0].client.platform_version.split())
    return [
        {"kind": kind, "count": count, "compute_capability": capability, "runtime": runtime}
        for (kind, capability), count in kinds.items()
    ]


def _kernels(device: Any) -> dict[str, dict[str, str]]:
    def states(obstacles: dict[str, str | None], chosen: str) -> dict[str, str]:
        usable = {name: "would be used" if name == chosen else "can run" for name in obstacles}
        return usable | {name: f"cannot run: {why}" for name, why in obstacles.items() if why}

    found = {
        format.name: states(
            {name: backend.obstacle(device) for name, backend in format.backends.items()},
            format.select("auto", device).backend,
        )
        for format in FORMATS.values()
    }
    attention = {name: kernels.obstacle(name, device) for name in get_args(kernels.Attention)[1:]}
    return found | {"attention": states(attention, kernels.current_kernels().attention)}

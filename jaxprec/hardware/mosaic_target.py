"""Compiling programs with Mosaic GPU kernels for several architectures in one process.

Mosaic assembles every kernel for the architecture of the first that the process compiled, and fails
on any other. This is the adapter for its private lowering rule.
"""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import jax

_CONFIG = "mhlo.backend_config"
_first: list[tuple[str, bytes]] = []
"""The compute capability and the hash of the first kernel."""


@contextlib.contextmanager
def any_architecture(device: Any) -> Iterator[None]:
    """For a compile-only `device`, whose programs never run.

    Kernels for a later architecture keep their operands and results, but are not assembled: they
    take the first kernel's hash, by which Mosaic finds machine code that it already has.
    """
    if device.platform == "cpu" or jax.__version_info__ < (0, 11, 2):
        yield
        return
    from jax.experimental.mosaic.gpu import core
    from jax.extend.mlir import ir

    rule, capability = core._mosaic_gpu_lowering_rule, device.compute_capability

    def lower(*args: Any, **options: Any) -> Any:
        results = rule(*args, **options)
        attributes = results[0].owner.attributes
        entries: Any = ir.DictAttr(attributes[_CONFIG])
        config = {entry.name: entry.attr for entry in entries}
        if not _first:
            _first.append((capability, config["kernel_hash"].value_bytes))
        if capability != _first[0][0]:
            config["kernel_hash"] = ir.StringAttr.get(_first[0][1])
            attributes[_CONFIG] = ir.DictAttr.get(config)
        return results

    with mock.patch.object(core, "_mosaic_gpu_lowering_rule", lower):
        yield

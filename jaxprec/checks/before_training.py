"""The checks of the kernels that a step calls, before it first runs."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax

from jaxprec.checks import experts, matmul
from jaxprec.checks.attention import attention_check
from jaxprec.checks.exchange import exchange_check
from jaxprec.checks.fused_quantizer import fused_quantizer_check
from jaxprec.checks.harness import Harness
from jaxprec.checks.norm import norm_check
from jaxprec.checks.nvfp4_quantizer import nvfp4_quantizer_check
from jaxprec.checks.outcome import Check, Outcome
from jaxprec.checks.scan import scan_check
from jaxprec.errors import TrainingError
from jaxprec.formats import FORMATS
from jaxprec.formats.mxfp8.native import Fusing
from jaxprec.formats.nvfp4 import te as nvfp4
from jaxprec.matmul.format import TWIN
from jaxprec.parallel.hosts import failing_together
from jaxprec.parallel.mesh import make_mesh
from jaxprec.programs.kernel_calls import (
    AttentionCall,
    Call,
    ExchangeCall,
    MatmulCall,
    NormCall,
    ScanCall,
    noting_calls,
)


def check_calls(harness: Harness, calls: Sequence[Call]) -> list[Outcome]:
    """Raises at the first kernel that is wrong. All processes must call it."""
    checks = dict.fromkeys(check for call in calls for check in _checks_of(harness, call))
    return [run_once(*check) for check in checks]


@contextlib.contextmanager
def checking_gpu_kernels(harness: Harness) -> Iterator[None]:
    """On leaving, checks those of what was traced inside. A CPU has none."""
    with noting_calls() as calls:
        yield
    if harness.device.platform != "cpu":
        check_calls(harness, calls)


@functools.cache
def run_once(make: Callable[..., Check], harness: Harness, *arguments: Any) -> Outcome:
    # Each on its own: a process that went on alone would wait for the others in a compilation.
    with failing_together(), jax.set_mesh(harness.mesh):
        outcome, error = make(harness, *arguments).run()
        if outcome.status == "failed":
            raise TrainingError(
                f"The check {outcome.name} failed before the first step: {outcome.detail} "
                "Please report the output of `jaxprec doctor --full --json`."
            ) from error
    return outcome


def _checks_of(harness: Harness, call: Call) -> Iterator[tuple]:
    """Each as the function that makes it, and that function's arguments."""
    on_cpu = harness.device.platform == "cpu"
    match call:
        case MatmulCall(backend, is_grouped):
            if on_cpu:
                # Its devices are all alike, and one program then serves every mesh.
                harness = Harness(make_mesh(devices=harness.mesh.local_devices[:1]))
                is_grouped &= backend.name != TWIN
            product = matmul.experts_check if is_grouped else matmul.dense_check
            for format in FORMATS.values():
                if backend in format.backends.values():
                    yield matmul.quantizer_check, harness, format, backend
                    yield product, harness, format, backend
            if isinstance(backend, Fusing) and not on_cpu:
                yield fused_quantizer_check, harness, backend
            if isinstance(backend, nvfp4.TransformerEngine):
                yield nvfp4_quantizer_check, harness, nvfp4.TransformerEngine()
            if is_grouped and backend.slab_kernels():
                yield experts.mlp_check, harness, backend
        case AttentionCall():
            yield attention_check, harness, call
        case NormCall():
            yield norm_check, harness, call
        case ScanCall():
            yield scan_check, harness, call
        case ExchangeCall() if call.kernel != "xla" or not on_cpu:
            yield exchange_check, harness, call

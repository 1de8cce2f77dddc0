"""Each format and fused kernel beside plain BF16: the time of both passes, at a layer's size."""

import dataclasses
import functools
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxprec.checks import attention, exchange, matmul, norm, scan
from jaxprec.checks.compare import normal
from jaxprec.checks.harness import Harness
from jaxprec.checks.narrow_kernels import require_narrow_kernels
from jaxprec.checks.outcome import Failed
from jaxprec.matmul import Backend, Format, Native
from jaxprec.matmul.format import TWIN
from jaxprec.ops.expert_parallel import connect
from jaxprec.ops.kernels import use_kernels
from jaxprec.programs.kernel_calls import AttentionCall, ExchangeCall, NormCall, ScanCall

_ROUNDS, _SECONDS_A_ROUND, _MOST_CALLS = 5, 0.03, 20
_EXPERTS = 8


@dataclasses.dataclass
class Timer:
    """Its methods are checks. A kernel that goes wrong only at this size fails one."""

    harness: Harness
    _baselines: dict[Callable, Callable] = dataclasses.field(default_factory=dict)

    @property
    def _size(self) -> tuple[int, int]:
        """Tokens and features."""
        return (8192, 4096) if self.harness.device.platform == "gpu" else (1024, 256)

    def dense(self, format: Format, backend: Backend) -> str:
        tokens, width = self._size
        inputs = [_noise(0, tokens, width), _noise(1, tokens, width), _noise(2, width, width)]
        size = f"{tokens} x {width} x {width}"
        return self._matmul(matmul.dense_passes, format, backend, inputs, size)

    def experts(self, format: Format, backend: Backend) -> str:
        tokens, width = self._size
        inner, sizes = width // 4, np.full(_EXPERTS, tokens // _EXPERTS, np.int32)
        inputs = [_noise(0, tokens, inner), _noise(1, tokens, width)]
        inputs += [_noise(2, _EXPERTS, width, inner), sizes]
        size = f"{tokens} x {width} x {inner} in {_EXPERTS} experts"
        return self._matmul(matmul.experts_passes, format, backend, inputs, size)

    def attention(self, call: AttentionCall) -> str:
        call = dataclasses.replace(call, length=self._size[0] // 2)
        ours, inputs = attention.attention_program(self.harness, call, rows=2)
        tiled = dataclasses.replace(call, kernel="tiled")
        twin, _ = attention.attention_program(self.harness, tiled, rows=2)
        calls = self._bind(ours, inputs)[1], self._bind(twin, inputs)[1]
        return _race(*calls, "tiled in BF16", attention.TOLERANCE, f"rows of {call.length} tokens")

    def norm(self, call: NormCall) -> str:
        inputs = norm.norm_inputs(call, tokens := self._size[0])
        with use_kernels(norm="cudnn", device=self.harness.device):
            ours, twin = (
                self._bind(functools.partial(norm.norm_passes, kernel, call.centre), inputs)[1]
                for kernel in ("cudnn", "xla")
            )
            return _race(ours, twin, "xla in BF16", norm.TOLERANCE, f"{tokens} x {call.width}")

    def scan(self, call: ScanCall) -> str:
        inputs = scan.scan_inputs(call, rows=1, length=(tokens := self._size[0]), groups=8)
        ours, twin = (
            self._bind(functools.partial(scan.scan_passes, each), inputs)[1]
            for each in (call, dataclasses.replace(call, kernel="xla"))
        )
        size = f"{tokens} tokens and {8 * call.group} heads"
        return _race(ours, twin, "xla in BF16", scan.RATE_TOLERANCE, size)

    def exchange(self, call: ExchangeCall) -> str:
        harness, size = self.harness, f"{call.tokens} x {call.width} a device"
        inputs = {at: exchange.exchange_inputs(call, at, skew=0) for at in harness.local_positions}

        def bind() -> Callable:
            connect(harness.mesh, call.owners, **call.sizes)
            program = harness.compile(exchange.exchange_program(call), *inputs[0])
            return functools.partial(program, *harness.place(inputs))

        with use_kernels(exchange="xla", device=harness.device):
            twin = bind()
        with use_kernels(exchange="nccl", device=harness.device):
            return _race(bind(), twin, "xla in BF16", exchange.TOLERANCE, size)

    def _matmul(
        self, passes: Callable, format: Format, backend: Backend, inputs: Sequence, size: str
    ) -> str:
        if passes not in self._baselines:
            self._baselines[passes] = self._bind(functools.partial(passes, Native()), inputs)[1]
        program, ours = self._bind(functools.partial(passes, backend), inputs)
        if backend.name != TWIN and self.harness.device.platform == "gpu":
            require_narrow_kernels(program)
        noise = 10 ** (-format.gaussian_decibels / 20)
        return _race(ours, self._baselines[passes], "BF16", 1.5 * noise, size)

    def _bind(self, fn: Callable, inputs: Sequence[np.ndarray]) -> tuple[Any, Callable]:
        program = self.harness.compile(fn, *inputs)
        return program, functools.partial(program, *self.harness.replicate(*inputs))


_noise = functools.lru_cache(6)(normal)


def _race(ours: Callable, baseline: Callable, against: str, tolerance: float, size: str) -> str:
    if not (error := float(_worst_error(ours(), baseline()))) <= tolerance:
        raise Failed(
            f"at {size} it differs from {against} by {error:.1e}; a relative error of "
            f"{tolerance:.1e} is allowed"
        )
    calls = int(min(max(_SECONDS_A_ROUND / _seconds(baseline, 1), 1), _MOST_CALLS))
    # In turns, so that a change of clock speed or of load falls on both.
    rounds = [(_seconds(ours, calls), _seconds(baseline, calls)) for _ in range(_ROUNDS)]
    own, other = map(statistics.median, zip(*rounds, strict=True))
    return (
        f"{other / own:.2f} times the speed of {against}: {own * 1e3:.2f} ms and "
        f"{other * 1e3:.2f} ms at {size}"
    )


def _seconds(call: Callable, times: int) -> float:
    start = time.perf_counter()
    for _ in range(times):
        result = call()
    jax.block_until_ready(result)
    return (time.perf_counter() - start) / times


@jax.jit
def _worst_error(actual: dict[str, Array], expected: dict[str, Array]) -> Array:
    def error(a: Array, b: Array) -> Array:
        a, b = a.astype(jnp.float32), b.astype(jnp.float32)
        return jnp.sqrt(jnp.square(a - b).sum() / jnp.square(b).sum())

    return jnp.stack([error(actual[name], expected[name]) for name in expected]).max()

"""XLA's options for a step, among them partial CUDA graphs, which XLA calls command buffers."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
from jax.extend import core

from jaxprec.errors import InputError, check_choice
from jaxprec.hardware.gpus import gpu_generation

KINDS = (
    "fusion",
    "cublas",
    "cublaslt",
    "cudnn",
    "custom_call",
    "collectives",
    "conditional",
    "while",
)
_MEGATRON_SCOPES = {
    "attn": "fusion, cublaslt, cudnn, custom_call, conditional",
    "mamba": "fusion, cublas, cublaslt, custom_call, while",
    "mlp": "fusion, cublaslt, custom_call",
    "moe_router": "fusion, cublas",
    "moe_preprocess": "fusion",
    "moe": "fusion, custom_call, collectives",
}


def compiler_options(
    cuda_graphs: Sequence[str] | None, xla_options: Mapping[str, Any] | None, device: Any
) -> dict[str, Any]:
    """For `jax.jit`. A misspelt option fails here, not after the model has been traced."""
    if options := dict(xla_options or {}):
        try:
            jax.jit(lambda: 0, compiler_options=options).lower().compile()
        except jax.errors.JaxRuntimeError as error:
            raise InputError(
                f"XLA refuses runtime.xla: {error}. Correct that option, or set it to null."
            ) from None
    return options | graph_options(cuda_graphs, device)


def graph_options(kinds: Sequence[str] | None, device: Any) -> dict[str, str]:
    """The compiler's options. None leaves the choice to XLA, and no kinds captures nothing."""
    for kind in kinds or ():
        if kind in _MEGATRON_SCOPES:
            raise InputError(
                f"cuda_graphs lists kinds of operation, since XLA cannot capture by module. For "
                f"{kind!r}, list {_MEGATRON_SCOPES[kind]}."
            )
        check_choice("kind in cuda_graphs", kind, KINDS)
    if kinds and not gpu_generation(device):
        raise InputError(
            f"cuda_graphs needs an NVIDIA GPU, not {device.device_kind}. Set it to null."
        )
    if kinds and set(kinds) <= {"conditional", "while"}:
        raise InputError(
            "cuda_graphs can capture a loop or a branch only with what is inside it. Add fusion."
        )
    if kinds is None or not gpu_generation(device):
        return {}
    return {"xla_gpu_enable_command_buffer": ",".join(kind.upper() for kind in kinds)}


def equations(jaxpr: Any) -> Iterator[core.JaxprEqn]:
    """Every equation of a jaxpr, nested ones included."""
    for equation in getattr(jaxpr, "jaxpr", jaxpr).eqns:
        yield equation
        for inner in core.jaxprs_in_params(equation.params):
            yield from equations(inner)

"""Compiling for a GPU with no driver to ask."""

import contextlib
import importlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from unittest import mock

import jax
from jax.extend.mlir import ir
from jax.sharding import Mesh
from jax.stages import Compiled, Lowered

from jaxprec.hardware import cudnn_frontend, cudnn_grouped, te
from jaxprec.hardware.mosaic_target import any_architecture

QUICK_KERNELS = {
    # With no GPU to time on, this pass would compile each kernel only to keep its first choice.
    "xla_gpu_experimental_enable_fusion_autotuner": False,
    # These act only on the machine code inside a kernel, which nothing here reads.
    "xla_backend_optimization_level": 0,
    "xla_llvm_disable_expensive_passes": True,
    "xla_gpu_disable_gpuasm_optimizations": True,
}
_JAX_CUDNN = "jax._src.cudnn.fused_attention_stablehlo"


@contextlib.contextmanager
def without_a_driver(mesh: Mesh) -> Iterator[None]:
    """Trace and compile for `mesh`'s compile-only devices.

    The libraries' questions to the driver go to a mock: every fused kernel exists, and none of
    Transformer Engine's needs scratch memory.
    """
    with contextlib.ExitStack() as stack:
        stack.enter_context(jax.sharding.use_abstract_mesh(mesh.abstract_mesh))
        device = mesh.devices.flat[0]
        stack.enter_context(cudnn_frontend.mocked_driver(device))
        stack.enter_context(cudnn_grouped.mocked_driver(device))
        stack.enter_context(any_architecture(device))
        if device.platform != "cpu":
            for name, answer in _cudnn_answers(device.compute_capability).items():
                stack.enter_context(mock.patch(f"{_JAX_CUDNN}.{name}", answer))
        if device.platform != "cpu" and te.missing() is None:
            capability = int(device.compute_capability.replace(".", ""))
            for module, name, answer in _te_answers(capability):
                stack.enter_context(mock.patch.object(module, name, lambda *_, _a=answer, **__: _a))
            # The communicator that a trace sets up here is not a real one.
            stack.enter_context(mock.patch.object(te.load("cpp_extensions.ep"), "_ep_config", None))
        yield


def compile_quickly(lowered: Lowered, options: Mapping[str, Any] | None = None) -> Compiled:
    """For compile-only devices. The program can be read, and could not be run.

    XLA asks the driver to build cuDNN's kernels. Under other names they stay opaque calls, with the
    same operands and results, but no scratch memory.
    """

    def rename(operation: ir.Operation) -> ir.WalkResult:
        if operation.name == "stablehlo.custom_call":
            target = ir.StringAttr(operation.attributes["call_target_name"])
            if target.value.startswith(("__cudnn$fmha", "__op$block_scaled_dot")):
                renamed = ir.StringAttr.get(target.value.lstrip("_"), operation.context)
                operation.attributes["call_target_name"] = renamed
        return ir.WalkResult.ADVANCE

    module: Any = lowered.compiler_ir()
    module.operation.walk(rename)
    # Under Auto axes, JAX lowers its call again as XLA partitions the program.
    name_of = importlib.import_module(_JAX_CUDNN).get_custom_call_name
    with mock.patch(f"{_JAX_CUDNN}.get_custom_call_name", lambda *x: name_of(*x).lstrip("_")):
        return lowered.compile(
            {**QUICK_KERNELS, "xla_gpu_mock_custom_calls": True, **(options or {})}
        )


def _cudnn_answers(capability: str) -> dict[str, Callable]:
    own = float(capability.rstrip("af"))
    return {
        "check_cudnn_version": lambda: 92000,
        "check_compute_capability": lambda least: own >= float(least),
        "is_cuda_compute_capability_equal": lambda other: own == float(other),
    }


def _te_answers(capability: int) -> Iterator[tuple[Any, str, Any]]:
    native = importlib.import_module("transformer_engine_jax")
    scratch = [1], native.DType.kByte
    answers = {
        "get_device_compute_capability": capability,
        "get_min_device_compute_capability": capability,
        "get_all_device_compute_capability": (capability,),
        "get_norm_fwd_workspace_sizes": (scratch,),
        "get_norm_bwd_workspace_sizes": (scratch,),
        "get_fused_attn_fwd_workspace_sizes": scratch,
        "get_fused_attn_bwd_workspace_sizes": scratch,
        "get_fused_attn_backend": (native.NVTE_Fused_Attn_Backend.NVTE_F16_arbitrary_seqlen, ""),
        # This way, unlike the other, Transformer Engine opens no communicator of its own.
        "use_nccl_comm_from_xla": True,
        "run_borrowed_comm_bootstrap": None,
        "ep_handle_mem_size": 1,
    }
    kernels = ("attention", "ep", "gemm", "misc", "normalization", "quantization")
    for module in (native, *(te.load(f"cpp_extensions.{kernel}") for kernel in kernels)):
        yield from (
            (module, name, answer) for name, answer in answers.items() if name in vars(module)
        )

"""Compiling for GPUs that are not here, and reading the result."""

import collections

import jax
import optax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxprec as jp
from jaxprec import train
from jaxprec.formats import use_backends
from jaxprec.plan.driverless import QUICK_KERNELS, without_a_driver
from jaxprec.plan.targets import TARGETS
from jaxprec.train.step import Steps
from support import BF16
from support.hlo import Program


def one_gpu():
    """A mesh of one GB200, and a maker of shapes on it."""
    mesh = train.make_mesh(devices=TARGETS["gb200"].devices(1)[:1])

    def shaped(shape, dtype=BF16):
        return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, P()))

    return mesh, shaped


def compile_for(mesh, backend, fn, *shapes, **kernels):
    device = mesh.devices.flat[0]
    with (
        without_a_driver(mesh),
        use_backends(backend, device, needed=()),
        jp.use_kernels(**kernels, device=device),
    ):
        return Program(fn.trace(*shapes).lower(lowering_platforms=("cuda",)).compile())


def compile_step(
    model,
    mesh,
    shape,
    optimizer=None,
    *,
    backend="te",
    trace_only=False,
    general=False,
    microbatches=1,
    cuda_graphs=None,
    xla_options=None,
    **kernels,
):
    device = mesh.devices.flat[0]
    options = {"microbatches": microbatches, "cuda_graphs": cuda_graphs, "xla_options": xla_options}
    steps = Steps(
        model, train.CausalLM(), optimizer or optax.sgd(0.1), mesh, grad_dtype=BF16, **options
    )
    rows = jax.ShapeDtypeStruct(shape, "int32", sharding=steps.batch_sharding)
    batch = dict.fromkeys(["input_ids", "segment_ids", "labels"], rows)
    with (
        without_a_driver(mesh),
        use_backends(backend, device, needed=()),
        jp.use_kernels(**kernels, device=device),
    ):
        traced = steps.trace(steps.abstract_state, batch, general=general)
        return traced if trace_only else traced.lower().compile(QUICK_KERNELS)


def calls(program):
    return collections.Counter(instruction.target for instruction in program.named.values())


def native_gemms(program):
    """Those whose operands are E4M3 with E8M0 scales."""
    gemms = [i for i in program.named.values() if i.opcode == "scaled-dot" or "gemm" in i.target]
    dtypes = [[shape.dtype for shape in program.operand_shapes(gemm)] for gemm in gemms]
    return sum(own.count("f8e4m3fn") == own.count("f8e8m0fnu") == 2 for own in dtypes)


def collectives(program, kind):
    """The shape of every array that collectives of this kind return."""
    found = [i for i in program.named.values() if i.opcode in (kind, f"{kind}-start")]
    return [shape for instruction in found for shape in instruction.shapes]

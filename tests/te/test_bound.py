"""The bound on a compiled program's time, against costs that are worked out by hand.

An H100 moves 3.35 TB a second, and does 1,979 TFLOP in FP8, 989 in BF16 and 67 in FP32.
"""

import functools

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from pytest import approx  # noqa: PT013

import jaxprec as jp
from jaxprec import train
from jaxprec.formats import use_backends
from jaxprec.ops.fused_attention import attention
from jaxprec.plan.bound import bound_of
from jaxprec.plan.driverless import compile_quickly, without_a_driver
from jaxprec.plan.links import Fabric
from jaxprec.plan.targets import TARGETS
from jaxprec.programs.declared import declared_cost
from jaxprec.programs.hlo import Program
from support import BF16, F32

pytestmark = pytest.mark.te

N = 8192
MATRIX = (N, N), BF16
BYTES, PRODUCT = 2 * N * N, 2 * N**3
ONE_PASS = 2 * BYTES / 3.35e12


def bound(fn, *arrays, gpu="h100", axes=None, donate=(), attention="auto", **options):
    target, axes = TARGETS[gpu], axes or {"data": 1}
    count = axes["data"] * axes.get("fsdp", 1)
    mesh = train.make_mesh(**axes, devices=target.devices(count)[:count])
    shapes = [jax.ShapeDtypeStruct(*x, sharding=NamedSharding(mesh, P())) for x in arrays]
    each = jax.shard_map(fn, mesh=mesh, in_specs=P(), out_specs=P(), check_vma=False)
    device = mesh.devices.flat[0]
    with (
        without_a_driver(mesh),
        use_backends("te", device, needed=()),
        jp.use_kernels(attention=attention, device=device),
    ):
        lowered = jax.jit(each, donate_argnums=donate).trace(*shapes).lower()
        program = Program(compile_quickly(lowered, options))
    return bound_of(program, target, Fabric.of(mesh))


def test_a_fusion_reads_and_writes_once_and_names_its_line():
    found = bound(lambda x, y: jnp.tanh(x) * y + x, MATRIX, MATRIX)
    assert found.kernel_seconds == approx(3 * BYTES / 3.35e12)
    assert (found.launches, found.host_reads, found.matmul_seconds) == (1, 0, 0)
    (kernel,) = found.dearest_kernels
    line = test_a_fusion_reads_and_writes_once_and_names_its_line.__code__.co_firstlineno + 1
    assert (kernel.source, kernel.limited_by) == (f"te/test_bound.py:{line}", "bytes")


@pytest.mark.parametrize(
    ("dtype", "precision", "peak", "triton"),
    [
        (BF16, None, 989e12, False),
        (BF16, None, 989e12, True),
        (F32, None, 989e12 / 2, False),
        (F32, "highest", 67e12, False),
        (F32, "BF16_BF16_F32_X3", 989e12 / 3, True),
    ],
)
def test_a_matmul_goes_at_the_rate_of_the_units_that_it_uses(dtype, precision, peak, triton):
    def product(a, b):
        return jnp.einsum("bmk,bnk->bmn", a, b, precision=precision)

    shapes = ((2, N, N // 2), dtype), ((2, N // 2, N // 2), dtype)
    found = bound(product, *shapes, xla_gpu_enable_triton_gemm=triton)
    assert found.matmul_seconds == approx(PRODUCT / 2 / peak)


def test_a_thin_matmul_goes_at_the_rate_of_memory():
    found = bound(jnp.matmul, ((16, N), BF16), MATRIX, xla_gpu_enable_triton_gemm=False)
    assert found.kernel_seconds == approx((BYTES + 2 * 2 * 16 * N) / 3.35e12)


def test_cudnns_block_scaled_matmul_goes_at_the_rate_of_fp8():
    values, scales = ((1, N, N), jnp.float8_e4m3fn), ((1, N, N // 32), jnp.float8_e8m0fnu)
    found = bound(jax.nn.scaled_matmul, values, values, scales, scales, gpu="gb200")
    assert found.matmul_seconds == approx(PRODUCT / 5e15)


def test_padding_is_paid_for():
    def product(x, w):
        with jax.named_scope("mlp"):
            return jp.mxfp8.dot_general(x, w, (((1,), (0,)), ((), ())))

    found = bound(product, ((N, N + 1), BF16), ((N + 1, N), BF16), gpu="gb200")
    assert found.seconds_by_layer["mlp"]["matmuls"] == approx(2 * N * (N + 32) * N / 5e15)
    assert not found.unknown_kernels


@pytest.mark.parametrize("kernel", ["te", "cudnn"])
def test_attention_costs_two_matmuls_forward_and_five_backward(kernel):
    def loss(q, k, v):
        return attention(q, k, v, None, causal=True, scale=None).astype(F32).sum()

    heads = [((2, N, count, 128), BF16) for count in (32, 8, 8)]
    found = bound(jax.grad(loss, (0, 1, 2)), *heads, attention=kernel)
    assert found.matmul_seconds == approx(7 * 2 * (2 * 32 * N * N / 2) * 128 / 989e12)


def test_slices_gathers_and_updates_cost_only_what_they_touch():
    stack, index = ((8, N, N), BF16), ((), jnp.int32)
    picked = bound(lambda x, i: -lax.dynamic_index_in_dim(x, i), stack, index)
    halves = bound(lambda x: x[0] * x[5], stack)
    rows = bound(lambda x, i: x.reshape(-1, N)[i], stack, ((N,), jnp.int32))
    update = functools.partial(lax.dynamic_update_index_in_dim, axis=0)
    updated = bound(lambda x, y, i: update(x, -y, i), stack, MATRIX, index, donate=0)
    seconds = [found.kernel_seconds for found in (picked, halves, rows, updated)]
    assert seconds == approx([ONE_PASS, 1.5 * ONE_PASS, ONE_PASS, ONE_PASS], rel=1e-3)


def test_a_loop_counts_each_trip_and_what_the_host_must_decide_counts_least():
    def loops(x, count):
        x = lax.fori_loop(0, 5, lambda _, x: jnp.sin(x), x)
        x = lax.fori_loop(0, count, lambda _, x: x @ x, x)
        return lax.cond(count > 3, lambda x: x @ x, jnp.cos, x)

    found = bound(loops, MATRIX, ((), jnp.int32), donate=0)
    sines = found.dearest_kernels[0]
    assert (sines.launches, sines.seconds, found.matmul_seconds) == (5, approx(5 * ONE_PASS), 0)
    assert (found.host_reads, len(found.open_loops)) == (2, 1)


def test_a_custom_kernel_is_never_free():
    def kernels(x):
        call = jax.ffi.ffi_call("somebodys", jax.ShapeDtypeStruct(x.shape, x.dtype))
        with declared_cost("ours", fp8=PRODUCT, fp32=1e6):
            x = call(x)
        return call(x)

    found = bound(kernels, MATRIX)
    assert [(x.name, x.limited_by, x.seconds) for x in found.dearest_kernels] == [
        ("ours", "fp8", approx(PRODUCT / 1979e12)),
        ("somebodys", "bytes", approx(ONE_PASS)),
    ]
    assert found.unknown_kernels == ["somebodys"]


@pytest.mark.parametrize(
    ("collective", "seconds"),
    [
        (lambda x: lax.all_gather(x, "fsdp"), 7 * BYTES / 450e9),
        (lambda x: lax.all_gather(x, "data"), BYTES / 50e9),
        (lambda x: lax.psum(x, "fsdp"), 2 * 7 / 8 * BYTES / 450e9),
        (lambda x: lax.all_to_all(x, ("data", "fsdp"), 0, 0, tiled=True), BYTES / 2 / 50e9),
        (lambda x: lax.ppermute(x, "data", [(0, 1), (1, 0)]), BYTES / 50e9),
    ],
)
def test_a_collective_alone_is_all_exposed_on_its_slowest_link(collective, seconds):
    found = bound(collective, MATRIX, axes={"data": 2, "fsdp": 8})
    assert found.exposed_seconds == approx(seconds)


def test_a_matmul_hides_as_much_of_a_collective_as_it_lasts():
    def both(x, w):
        return lax.all_gather(x, "fsdp"), w @ w

    options = {"xla_gpu_enable_latency_hiding_scheduler": True}
    found = bound(both, MATRIX, MATRIX, axes={"data": 1, "fsdp": 8}, **options)
    assert found.exposed_seconds == approx(7 * BYTES / 450e9 - PRODUCT / 989e12)
    assert found.seconds == approx(7 * BYTES / 450e9)


def test_offloading_waits_for_the_hosts_link():
    def there_and_back(x):
        _, kept = lax.scan(
            lambda *_: (None, jax.device_put(x, jax.memory.Space.Host)), None, length=3
        )
        return lax.scan(
            lambda y, h: (y * jax.device_put(h, jax.memory.Space.Device), None), x, kept
        )[0]

    assert bound(there_and_back, MATRIX).exposed_seconds == approx(6 * BYTES / 64e9, rel=0.05)


def test_the_bound_is_below_what_an_h100_was_measured_to_take():
    # PyTorch on an H100 SXM: this product at 798 TFLOP a second, and a copy at 3.0 TB.
    assert 0.7 < bound(jnp.matmul, MATRIX, MATRIX).seconds / (PRODUCT / 798e12) < 1
    assert 0.7 < bound(jnp.negative, MATRIX).seconds / (2 * BYTES / 3.0e12) < 1

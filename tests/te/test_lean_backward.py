"""The three savings, in the backward program compiled for GB200 at Ultra's Mamba-2 projection."""

import functools

import jax
import jax.numpy as jnp
import pytest
from flax import nnx

import jaxprec as jp
from jaxprec.formats.mxfp8.fused import obstacle
from jaxprec.plan.driverless import without_a_driver
from support.gpu import compile_for, one_gpu
from support.projection import make_layer

pytestmark = [pytest.mark.te, pytest.mark.skipif(bool(obstacle()), reason=str(obstacle()))]
both_back_ends = pytest.mark.parametrize("backend", ["te", "xla"])

TOKENS, HIDDEN, WIDTHS = 8192, 8192, (16384, 18432, 256)
COLUMNS = sum(WIDTHS)


def fused(layer, x):
    return layer(x, mean_factor=1 / 64)


def plain(layer, x):
    normed = layer.norm(x)
    return jnp.split(layer.linear(normed), [WIDTHS[0], sum(WIDTHS[:2])], -1), normed


@functools.cache
def backward(forward, backend, *, with_normed=False):
    """Its arguments are what the forward pass kept, and the gradients of the outputs in use."""
    (mesh, shaped), layer = (
        one_gpu(),
        nnx.eval_shape(lambda: make_layer(HIDDEN, WIDTHS, use_bias=False)),
    )

    def outputs(layer, x):
        segments, normed = forward(layer, x)
        return [*segments, normed] if with_normed else segments

    def run(pullback, dys):
        d_layer, dx = pullback(dys)
        dw = d_layer.linear.kernel[...]
        return dw / 64 if forward is plain else dw, dx, d_layer.norm.scale[...]

    with without_a_driver(mesh), jp.mxfp8.use_backend(backend, device=mesh.devices.flat[0]):
        ys, pullback = jax.eval_shape(
            functools.partial(jax.vjp, outputs), layer, shaped((TOKENS, HIDDEN))
        )
    shapes = jax.tree.map(lambda x: shaped(x.shape, x.dtype), (pullback, ys))
    return compile_for(mesh, backend, jax.jit(run), *shapes)


def writers(program, dtype, *dims):
    return [
        k
        for k, _ in program.executed()
        if any((s.dtype, sorted(s.dims)) == (dtype, sorted(dims)) for s in k.shapes)
    ]


def reads_of_dy(program):
    """How many times over the program reads the segments, or a BF16 copy of them."""
    widths = {(TOKENS, width) for width in (*WIDTHS, COLUMNS)}
    widths |= {(TOKENS // 32, 32, width // 32, 32) for _, width in widths}  # In blocks.
    reads = [s for k, _ in program.executed() for s in program.operand_shapes(k)]
    return sum(s.size for s in reads if s.dtype in ("bf16", "u16") and s.dims in widths) / (
        TOKENS * COLUMNS
    )


@both_back_ends
def test_segments_are_read_once_and_never_joined_in_bf16(backend):
    assert reads_of_dy(backward(fused, backend)) == 1
    assert reads_of_dy(backward(plain, backend)) >= 2


def test_the_mean_factor_has_no_pass_of_its_own():
    def passes(forward, backend):
        # The tokens are as many as the features, so a joined dy has dw's shape; it comes first.
        program = backward(forward, backend)
        kernels = writers(program, "bf16", HIDDEN, COLUMNS)
        return sum("concatenate" not in {i.opcode for i in program.inside(k)} for k in kernels)

    assert (passes(fused, "te"), passes(plain, "te")) == (1, 2)
    # XLA makes this saving itself, in its own GEMM.
    assert (passes(fused, "xla"), passes(plain, "xla")) == (1, 1)


def test_an_unused_norm_output_has_no_gradient_to_read():
    unused, zeros = backward(fused, "te"), backward(fused, "te", with_normed=True)
    assert zeros.bytes_moved() - unused.bytes_moved() >= 2 * TOKENS * HIDDEN
    assert not [k for k, _ in unused.executed() if not k.operands and k.bytes >= TOKENS * HIDDEN]


@both_back_ends
def test_it_moves_fewer_bytes_than_the_original_saves_in_time(backend):
    before, after = (backward(forward, backend) for forward in (plain, fused))
    for name, program in [("plain", before), ("fused", after)]:
        print(
            f"{backend}, {name}: {program.bytes_moved():,} bytes, {program.temporaries:,} at once"
        )
    assert before.bytes_moved() / after.bytes_moved() > 1.067
    assert after.temporaries <= before.temporaries

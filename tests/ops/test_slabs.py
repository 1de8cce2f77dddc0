"""The experts as they run on a GPU, around a mock of the grouped GEMM."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax
from jax.sharding import PartitionSpec as P

import jaxprec as jp
from jaxprec import train
from jaxprec.checks import experts as checks
from jaxprec.checks.harness import Harness
from jaxprec.formats import FORMATS
from jaxprec.formats.mxfp8 import MXFP8, te_grouped
from jaxprec.matmul import Shard, Weight
from jaxprec.matmul.grouped import grouped_matmul, prepare_experts
from jaxprec.models.mlp import SwiGLU
from jaxprec.ops.expert_parallel import through_experts
from jaxprec.ops.experts import weighted
from jaxprec.ops.routing import routing_of
from support import BF16, F32, exhaustive, f64, normal, relative_error, slow_but, with_gradients
from support.experts import crowded, in_place
from support.formats import grouped
from support.slabs import careless_gemm, use_slabs

SIZES = jnp.array([0, 130, 0, 128, 7])


@pytest.fixture(autouse=True)
def _slabs(monkeypatch):
    use_slabs(monkeypatch)
    yield
    jax.clear_caches()


@pytest.mark.parametrize("matmul", ["native", "mxfp8"])
def test_any_groups_and_widths_give_what_the_loop_gives(matmul):
    x, w, dy = normal(0, (300, 40), BF16), normal(1, (5, 40, 24)), normal(2, (300, 24), BF16)

    def passes():
        return with_gradients(lambda *v: jp.grouped_dot(*v, SIZES, matmul), x, w, cotangent=dy)

    found = passes()
    with jp.use_kernels(experts="loop"), jp.mxfp8.use_backend("portable"):
        expected = passes()
    assert max(map(relative_error, found, expected)) < 1e-3
    assert not f64(found[0])[265:].any()
    assert not f64(found[2])[[0, 2]].any()


def test_bf16_experts_can_be_batched_and_differentiated_twice():
    x, w, sizes = normal(0, (2, 140, 8), BF16), normal(1, (2, 8, 4), BF16), jnp.array([130, 7])

    def curvature(dot):
        def loss(w):
            return jnp.square(dot(x[0], w, sizes).astype(F32)).sum()

        return jax.jit(jax.grad(lambda w: jnp.square(jax.grad(loss)(w).astype(F32)).sum()))(w)

    def by_hand(x, w, sizes):
        return jnp.concatenate([x[:130] @ w[0], x[130:137] @ w[1], jnp.zeros((3, 4), BF16)])

    assert relative_error(curvature(jp.grouped_dot), curvature(by_hand)) < 0.02
    batched = jax.jit(jax.vmap(lambda x: jp.grouped_dot(x, w, sizes)))(x)
    assert relative_error(batched[1], by_hand(x[1], w, sizes)) < 0.01


@pytest.mark.parametrize(
    "name",
    [
        "bf16/te",
        exhaustive("mxfp8/te"),
        pytest.param("mxfp8/cudnn", marks=pytest.mark.slow),
        exhaustive("fp8-block/te"),
    ],
)
def test_the_fused_mlp_equals_each_experts_own(name):
    harness = Harness(train.make_mesh(data=1))
    every = (checks.mlp_check(harness, backend) for backend in checks.slab_backends())
    outcome, _ = next(check for check in every if check.name == f"experts/{name}").run()
    print(outcome.detail)
    assert outcome.status == "passed", outcome.detail


@pytest.mark.exhaustive
def test_the_check_notices_scales_that_are_another_groups(monkeypatch):
    def confused(a, b, slabs, contract, dtype, scales):
        return careless_gemm(a, b, slabs, contract, dtype, (scales[0], jnp.roll(scales[1], 512)))

    monkeypatch.setattr(te_grouped, "grouped_gemm", confused)
    outcome, _ = checks.mlp_check(Harness(train.make_mesh(data=1)), MXFP8.backends["te"]).run()
    assert outcome.status == "failed"
    assert "precision.backend=portable" in outcome.detail


class Normalized(SwiGLU):
    """A user's subclass. Zeros become NaN in it, and `gain`'s gradient is a sum over all rows."""

    def __call__(self, rows, sizes):
        gate, up = jnp.split(self.gate_up(rows, sizes).astype(F32), 2, axis=1)
        inner = gate * lax.rsqrt(jnp.square(up).mean(1, keepdims=True))
        return self.down(inner, sizes) * self.gain[None]


@pytest.mark.parametrize("cls", slow_but([SwiGLU, Normalized], 0))
def test_routed_experts_give_what_the_loop_gives_and_move_rows_once(cls):
    experts = cls(128, 128, experts=4, std=0.1, out_std=0.1, rngs=nnx.Rngs(0))
    experts.gain, experts.gate_up.dtype, experts.down.dtype = (
        nnx.Param(normal(5, 128, BF16)),
        BF16,
        BF16,
    )
    graph, params = nnx.split(jp.nn.RoutedExperts(experts, 128, top_k=2))
    x, weights, _, chosen = crowded(2, 60, 2, 128, np.array([1, 0, -9, 0]), BF16)

    def layer(params, x, weights):
        return nnx.merge(graph, params)(x, chosen, weights)

    def passes():
        return with_gradients(
            lambda *v: layer(*v), params, x, weights, cotangent=normal(3, x.shape)
        )

    found, program = passes(), str(jax.make_jaxpr(lambda *v: layer(*v))(params, x, weights))
    with jp.use_kernels(experts="loop"):
        expected = passes()
    assert max(map(relative_error, *map(jax.tree.leaves, (found[0::2], expected[0::2])))) < 0.01
    assert relative_error(found[1], expected[1]) < 0.01
    assert relative_error(found[3], expected[3]) < 0.01
    # Rows go into slabs and come out of them. Nothing else gathers one.
    assert program.count("slice_sizes=(1, 128)") == 2
    assert ("name=_mlp" in program) == (cls is SwiGLU)


@pytest.mark.whole_steps
@pytest.mark.slow
@pytest.mark.parametrize("kernel", [exhaustive("auto"), "cudnn"])
def test_rows_and_weights_cross_devices_into_their_slabs_in_several_rounds(kernel):
    mesh = train.make_mesh(data=1, expert=2)

    @jax.shard_map(mesh=mesh, in_specs=P("expert"), out_specs=P("expert"), check_vma=False)
    def run(x, weights, kernels, chosen):
        experts = weighted(lambda rows, sizes: jnp.tanh(jp.grouped_dot(rows, kernels, sizes)))
        routing = routing_of(chosen, weights, 6)
        return through_experts(x, routing, None, ("expert",), 1, experts)[0]

    x, weights, kernels, chosen = crowded(2, 100, 2, 8, np.array([0, 0, 0, 1, -9, 0.5]), BF16)
    with jp.use_kernels(experts=kernel):  # cuDNN's slabs are twice as large.
        found, expected = (
            with_gradients(
                lambda *v, fn=fn: fn(*v, chosen),
                x,
                weights,
                kernels / 4,
                cotangent=normal(3, x.shape),
            )
            for fn in (run, in_place)
        )
    assert max(map(relative_error, found, expected)) < 0.01


@pytest.mark.whole_steps
@pytest.mark.slow
def test_a_sharded_stack_that_was_quantized_ahead_gives_the_whole_ones_products():
    backend, shard = FORMATS["fp8-block"].backends["te"], Shard(-2, ("fsdp",), F32)
    x, w, dy = normal(0, (300, 140), BF16), normal(1, (5, 140, 24)), normal(2, (300, 24), BF16)

    def on_a_device(own):
        prepared = prepare_experts(Weight(own, shard=shard), backend).prepared
        y, pullback = jax.vjp(
            lambda x, own: grouped_matmul(x, Weight(own, prepared, shard), SIZES, backend, BF16),
            *(x, own),
        )
        return y, *pullback(dy)

    mesh, spec = train.make_mesh(data=1, fsdp=2), P(None, "fsdp")
    specs = {"in_specs": spec, "out_specs": (P(), P(), spec)}
    y, dx, dw = jax.jit(jax.shard_map(on_a_device, mesh=mesh, **specs, check_vma=False))(w)
    expected = grouped(FORMATS["fp8-block"], x, w.astype(BF16), dy, SIZES)
    # Both devices have the same rows, and so add the same gradient.
    assert max(map(relative_error, (y, dx, f64(dw) / 2), expected)) < 2**-8


def test_a_forced_kernel_that_cannot_run_is_an_error():
    with (
        jp.use_kernels(experts="mosaic"),
        pytest.raises(ValueError, match=r"'mosaic' cannot run: it needs a Hopper GPU"),
    ):
        jp.grouped_dot(jnp.ones((4, 2), BF16), jnp.ones((1, 2, 2)), jnp.array([4]))

import importlib

import chex
import e3nn_jax as e3nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import PartitionSpec as P
from jax.test_util import check_grads
from scipy.linalg import block_diag
from scipy.spatial.transform import Rotation
from scipy.special import erf

import jaxprec as jp
from jaxprec import models
from support import (
    AXIS_TYPES,
    BF16,
    F32,
    GOLDEN,
    equations,
    exhaustive,
    f64,
    normal,
    relative_error,
    require,
    user_mesh,
    with_gradients,
)

pytestmark = pytest.mark.whole_steps

Conv = models.tpconv.FullyConnectedTensorProductConv
IN, SH, OUT = "3x0e + 2x1o + 1x0o", "1x0e + 1x1o + 1x2e", "2x0e + 3x1o + 2x1e + 2x0o + 1x0e"
N_SRC, N_DST, EDGES = 9, 8, 40
SRC, DST = np.random.default_rng(0).integers(0, [[N_SRC], [N_DST - 1]], (2, EDGES), np.int32)


def make(mlp=True, **options):
    conv = Conv(IN, SH, OUT, mlp_channels=[9, 8, 8] if mlp else None, rngs=nnx.Rngs(0), **options)
    for seed, (_, param) in enumerate(nnx.to_flat_state(nnx.state(conv, nnx.Param))):
        param.set_value(param[...] + normal(seed, param.shape, param.dtype) / 5)
    return conv


def inputs(conv, dtype=F32):
    shapes = {"src_features": (N_SRC, 10), "edge_sh": (EDGES, 9), "edge_envelope": (EDGES,)}
    shapes["edge_emb"] = (EDGES, conv.weight_numel if conv.mlp is None else 4)
    if conv.mlp is not None:
        shapes |= {"src_scalars": (N_SRC, 2), "dst_scalars": (N_DST, 3)}
    return {name: normal(seed, shape, dtype) for seed, (name, shape) in enumerate(shapes.items())}


@nnx.jit(static_argnames=("n_dst", "reduce"))
def run(conv, values, src=SRC, dst=DST, n_dst=N_DST, reduce="mean"):
    return conv(**values, graph=((src, dst), (len(values["src_features"]), n_dst)), reduce=reduce)


def harmonics(vectors):
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        return e3nn.spherical_harmonics(SH, vectors, True, "component").array


def swap_layout(x, irreps, to_e3nn):
    parts = []
    for (mul, ir), at in zip(e3nn.Irreps(irreps), e3nn.Irreps(irreps).slices(), strict=True):
        shape = (ir.dim, mul) if to_e3nn else (mul, ir.dim)
        parts.append(np.asarray(x)[:, at].reshape(-1, *shape).swapaxes(1, 2).reshape(len(x), -1))
    return np.concatenate(parts, axis=1)


def test_outputs_and_gradients_match_e3nn():
    golden = dict(np.load(GOLDEN / "tpconv.npz"))
    irreps = [str(golden[f"irreps_{part}"]) for part in ("in", "sh", "out")]
    conv = Conv(*irreps, batch_norm=False, rngs=nnx.Rngs(0))
    names = "node_features", "edge_vectors", "edge_weights"
    x, vectors, weights, cotangent = (golden[n].astype(F32) for n in (*names, "cotangent"))

    def apply(x, vectors, weights, reduce="sum"):
        graph = (golden["src"], golden["dst"]), (9, 9)
        return conv(x, harmonics(vectors), weights, graph, reduce=reduce)

    results = with_gradients(apply, x, vectors, weights, cotangent=cotangent)
    results += (jax.jit(apply, static_argnums=3)(x, vectors, weights, "mean"),)
    keys = ["out_sum", *(f"grad_{name}" for name in names), "out_mean"]
    for actual, key in zip(results, keys, strict=True):
        np.testing.assert_allclose(actual, golden[key], atol=1e-5, rtol=0)


@pytest.mark.parametrize("channels", [[9], [9, 8, 8]])
def test_the_mlp_reads_edge_source_and_destination_scalars_and_the_envelope_scales(channels):
    conv = Conv(IN, SH, OUT, False, channels, rngs=nnx.Rngs(0))
    values = inputs(conv)
    parts = values["edge_emb"], values["src_scalars"][SRC], values["dst_scalars"][DST]
    hidden = np.concatenate(list(map(f64, parts)), axis=1)
    for layer in conv.mlp.dense:
        layer.bias.set_value(normal(1, layer.bias.shape))
        weights = hidden @ f64(layer.kernel[...]) + f64(layer.bias[...])
        hidden = weights * (1 + erf(weights / np.sqrt(2))) / 2
    given = {name: values[name] for name in ("src_features", "edge_sh")}
    given["edge_emb"] = (weights * f64(values["edge_envelope"])[:, None]).astype(F32)
    assert relative_error(run(conv, values), run(make(False, batch_norm=False), given)) < 1e-5


@pytest.mark.slow
def test_several_activations_apply_in_turn():
    def output(activation):
        conv = make(mlp_activation=activation)
        return run(conv, inputs(conv))

    np.testing.assert_allclose(output([jnp.tanh, jnp.exp]), output(lambda x: jnp.exp(jnp.tanh(x))))
    np.testing.assert_allclose(output(None), output(lambda x: x))


@pytest.mark.parametrize("e3nn_layout", [True, False])
@pytest.mark.parametrize("batch_norm", [True, False])
@pytest.mark.parametrize("mlp", [True, False])
def test_it_is_equivariant_under_rotation_and_inversion(e3nn_layout, batch_norm, mlp):
    conv = make(mlp, batch_norm=batch_norm, e3nn_compat_mode=e3nn_layout)
    values, vectors = inputs(conv), normal(9, (EDGES, 3))

    def apply(x, vectors):
        x = x if e3nn_layout else swap_layout(x, IN, to_e3nn=False)
        y = run(conv, values | {"src_features": x, "edge_sh": harmonics(vectors)})
        return np.asarray(y) if e3nn_layout else swap_layout(y, OUT, to_e3nn=True)

    before = apply(values["src_features"], vectors)
    for sign in (1, -1):
        matrix = sign * Rotation.from_rotvec([0.3, -1.1, 0.7]).as_matrix().astype(F32)

        def moved(x, irreps, matrix=matrix, sign=sign):
            # Vectors turn with the matrix, and an odd block changes sign under inversion.
            blocks = [
                np.kron(np.eye(mul), (sign * matrix if ir.l else 1) * (ir.p if sign < 0 else 1))
                for mul, ir in e3nn.Irreps(irreps)
            ]
            return (f64(x) @ block_diag(*blocks).T).astype(F32)

        after = apply(moved(values["src_features"], IN), vectors @ matrix.T)
        np.testing.assert_allclose(after, moved(before, OUT), atol=2e-5)
        assert np.abs(after - before).max() > 0.1


def test_a_node_with_10000_edges_gets_the_fp32_sum_rounded_once():
    conv = Conv("1x0e", "1x0e", "1x0e", batch_norm=False, dtype=BF16, rngs=nnx.Rngs(0))
    weights, ones = abs(normal(0, (10_000, 1), BF16)), jnp.ones((10_000, 1), BF16)
    graph = (np.zeros(10_000, np.int32),) * 2, (1, 1)
    expected = f64(weights).sum().astype(BF16)
    y, dx = with_gradients(
        lambda x: conv(x, ones, weights, graph, reduce="sum"), ones[:1], cotangent=ones[:1]
    )
    chex.assert_type([y, dx], BF16)
    assert y.item() == dx.item() == expected > 7000
    assert conv(ones[:1], ones, ones, graph).item() == 1


def test_every_scatter_of_a_second_derivative_is_fp32():
    conv = make(dtype=BF16)

    def energy(values):
        return run(nnx.clone(conv), values).astype(F32).sum()

    def of_forces(values):
        return sum(jnp.square(x.astype(F32)).sum() for x in jax.grad(energy)(values).values())

    program = jax.make_jaxpr(jax.grad(of_forces))(inputs(conv, BF16))
    scatters = [
        e.outvars[0].aval.dtype for e in equations(program) if "scatter" in e.primitive.name
    ]
    assert len(scatters) >= 7
    assert set(scatters) == {np.dtype(F32), np.dtype("int32")}


@pytest.mark.parametrize("mlp", [True, exhaustive(False)])
@pytest.mark.slow
def test_fp64_stays_fp64_and_second_derivatives_are_right(mlp):
    with jax.enable_x64():
        conv = make(mlp, param_dtype=jnp.float64)
        values = inputs(conv, np.float64)
        apply = jax.jit(lambda values: run(nnx.clone(conv), values))
        chex.assert_type(apply(values), jnp.float64)
        # A step this small would vanish in any FP32 on the way.
        check_grads(apply, (values,), order=2, modes=["rev"], eps=1e-8, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("mlp", [True, False])
@pytest.mark.slow
def test_padding_changes_no_output_gradient_or_running_statistic(mlp):
    def results(values, masks=(), **graph):
        conv = make(mlp)

        def loss(conv, values):
            y = run(conv, values | dict(masks), **graph)
            return jnp.sin(y).sum(), y

        gradients, y = nnx.jit(nnx.grad(loss, argnums=(0, 1), has_aux=True))(conv, values)
        return gradients[0], nnx.state(conv, nnx.BatchStat), gradients[1] | {"y": y}

    values = inputs(make(mlp))
    padded = {
        name: jnp.pad(x, [(0, 3)] + [(0, 0)] * (x.ndim - 1), constant_values=jnp.nan)
        for name, x in values.items()
    }
    # One edge is masked, one ends at a masked node, and one at no node.
    masks = {"edge_mask": np.arange(EDGES + 3) != EDGES, "node_mask": np.arange(N_DST + 3) < N_DST}
    src, dst = np.append(SRC, [N_SRC, 0, 99]), np.append(DST, [0, N_DST, N_DST + 3])
    *actual, arrays = results(padded, masks, src=src, dst=dst, n_dst=N_DST + 3)
    *expected, real = results(values)
    assert relative_error(actual, expected) < 1e-5
    for name, x in arrays.items():
        np.testing.assert_allclose(x[:-3], real[name], atol=1e-4)
        np.testing.assert_array_equal(x[-3:], 0)


@pytest.mark.parametrize("edges", [1024, 1031])
def test_chunks_of_edges_give_what_all_at_once_give(edges):
    conv = Conv("64x0e", "0e", "128x0e", False, [4, 4], rngs=nnx.Rngs(0))
    src, dst = np.random.default_rng(1).integers(0, 8, (2, edges), np.int32)
    x, sh, emb = normal(0, (8, 64)), normal(1, (edges, 1)), normal(2, (edges, 4))

    def loss(conv, x, parts):
        pieces = zip(
            *(np.array_split(np.asarray(v), parts) for v in (sh, emb, src, dst)), strict=True
        )
        y = sum(conv(x, h, e, ((s, d), (8, 8)), reduce="sum") for h, e, s, d in pieces)
        return jnp.square(y).sum()

    gradients = nnx.jit(nnx.value_and_grad(loss, argnums=(0, 1)), static_argnums=2)
    assert relative_error(gradients(conv, x, 1), gradients(conv, x, 3)) < 1e-5
    assert "scan" in str(jax.make_jaxpr(lambda x: loss(conv, x, 1))(x))
    assert "scan" not in str(jax.make_jaxpr(lambda x: loss(conv, x, 3))(x))


def test_a_graph_with_no_edges_gives_zeros():
    conv = make(batch_norm=False)
    values = {k: x[:0] if k.startswith("edge") else x for k, x in inputs(conv).items()}
    np.testing.assert_array_equal(run(conv, values, SRC[:0], DST[:0]), np.zeros((N_DST, 20)))


@pytest.mark.parametrize("axis_type", AXIS_TYPES)
@pytest.mark.slow
def test_it_works_under_a_users_mesh(axis_type):
    values = inputs(make())
    expected = run(make(), values)
    with jax.set_mesh(user_mesh(axis_type)):
        values |= {k: jax.device_put(x, P("rows")) for k, x in values.items() if "edge" in k}
        actual = run(make(), values, *jax.device_put((SRC, DST), P("rows")))
    assert relative_error(actual, expected) < 1e-5


def test_a_policy_narrows_its_messages():
    conv = make()
    values = inputs(conv)
    wide = run(conv, values)
    jp.apply_policy(conv, jp.Policy.named("bf16"))
    chex.assert_type(narrow := run(conv, values), BF16)
    assert 1e-4 < relative_error(narrow, wide) < 0.03


@pytest.mark.parity
def test_batch_norm_is_e3nns_in_training_and_after(request):
    require(request, "e3nn", "parity")
    torch, theirs = (
        importlib.import_module("torch"),
        importlib.import_module("e3nn.nn").BatchNorm(OUT),
    )
    conv, bare = make(False), make(False, batch_norm=False)
    theirs.weight.data = torch.tensor(np.asarray(conv.batch_norm.scale[...]))
    theirs.bias.data = torch.tensor(np.asarray(conv.batch_norm.bias[...]))
    for step in range(3):
        if step == 2:
            conv.eval()
            theirs.eval()
        values = {name: x + step for name, x in inputs(conv).items()}
        expected = theirs(torch.tensor(np.asarray(run(bare, values)))).detach()
        np.testing.assert_allclose(run(conv, values), expected.numpy(), atol=1e-4)
    np.testing.assert_allclose(conv.batch_norm.var[...], theirs.running_var.numpy(), rtol=1e-5)


@pytest.mark.parametrize(
    ("mlp", "changes", "message"),
    [
        (True, {"reduce": "max"}, "Unknown reduce 'max'"),
        (True, {"src_features": np.ones((N_SRC, 11))}, "src_features must be 10 wide"),
        (True, {"src_features": np.ones((4, 10))}, r"src_features must be floats of shape \[9,"),
        (True, {"src_features": e3nn.zeros("10x0e", (N_SRC,))}, "must have the irreps"),
        (True, {"edge_sh": np.ones((EDGES, 4))}, "edge_sh must be 9 wide"),
        (True, {"dst_scalars": None}, r"mlp_channels\[0\], 9, but are \[4, 2\]"),
        (True, {"edge_envelope": np.ones(3)}, "edge_envelope must have shape"),
        (True, {"graph": (SRC, DST)}, "graph must be"),
        (True, {"graph": ((SRC, DST[1:]), (9, 8))}, "integer vectors of one length"),
        (False, {"edge_emb": np.ones((EDGES, 4))}, r"edge_emb must be the \d+ weights"),
        (False, {"src_scalars": np.ones((N_SRC, 2))}, "no src_scalars"),
    ],
)
def test_a_bad_input_is_named(mlp, changes, message):
    conv = make(mlp)
    with pytest.raises(ValueError, match=message):
        conv(**inputs(conv) | {"graph": ((SRC, DST), (N_SRC, N_DST))} | changes)


@pytest.mark.parametrize(
    ("irreps", "message"),
    [(("3x0q", SH, OUT), "in_irreps must be irreps"), (("1o", "0e", "1e"), "No product of")],
)
def test_bad_irreps_are_named(irreps, message):
    with pytest.raises(ValueError, match=message):
        Conv(*irreps, rngs=nnx.Rngs(0))

"""The fused quantizer: its twin, and its kernel in the interpreter."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import expit

from jaxprec import train
from jaxprec.checks.fused_quantizer import fused_quantizer_check, swizzled_reference
from jaxprec.checks.harness import Harness
from jaxprec.formats.mxfp8 import MXFP8, fused
from jaxprec.formats.mxfp8.fused import quantize_map
from jaxprec.matmul.activations import SQUARED_RELU, SWIGLU
from jaxprec.programs.declared import declaration
from support import BF16, F32, equations, f64, normal, raw_bytes
from support import mxfp8_reference as reference

needs_the_kernel = pytest.mark.skipif(bool(fused.obstacle()), reason=str(fused.obstacle()))
both_ways = pytest.mark.parametrize(
    "how", ["twin", pytest.param("interpret", marks=needs_the_kernel)]
)


@both_ways
def test_its_bytes_are_transformer_engines(how):
    # A CPU flushes subnormals, so only a GPU's tests give the kernel those.
    cases = [case for case in reference.CASES if case != "tiny" or how == "twin"]
    for case in cases:
        x = reference.TE[f"{case}/x"].view(BF16)
        padded = jnp.pad(x, [(0, -size % 128) for size in x.shape])
        layouts = quantize_map(None, jnp.split(padded, [64], axis=1), how=how)[:2]
        for q, layout in zip((q.plain() for q in layouts), ("row", "col"), strict=True):
            for found, name in [(q.data, "q"), (q.scale, "scale")]:
                golden = reference.TE[f"{case}/{layout}_{name}"]
                found = raw_bytes(found)[: golden.shape[0], : golden.shape[1]]
                np.testing.assert_array_equal(found, golden, f"{case} {layout} {name}")


def weighted(a, b, weight):
    return [a * weight, a + b, a * b]


@both_ways
def test_a_function_of_groups_gives_the_bytes_that_cublas_reads(how):
    ends, counts = np.array([0, 256, 256, 384]), np.array([0, 130, 0, 128])
    is_real = np.isin(np.arange(512), [*range(130), *range(256, 384)])
    x = f64(normal(0, (512, 256), BF16)) * np.exp2(np.arange(512)[:, None] // 8 % 7)
    x *= np.exp2(np.arange(256) // 16 % 5)
    weights = normal(1, 512, BF16)
    options = {"ends": jnp.asarray(ends), "counts": jnp.asarray(counts), "how": how}
    garbage = jnp.asarray(np.where(is_real[:, None], x, np.nan), BF16)
    *layouts, sums = quantize_map(weighted, [garbage], [weights], width=128, summed=True, **options)

    results = weighted(x[:, :128], x[:, 128:], f64(weights)[:, None])
    *segments, terms = (np.where(is_real[:, None], y, 0) for y in results)
    joined = np.concatenate(segments, axis=1).astype(np.float32).astype(BF16)
    for q, axis in zip(layouts, (1, 0), strict=True):
        for found, right in zip(
            (q.data, q.scale), swizzled_reference(joined, axis, ends), strict=True
        ):
            np.testing.assert_array_equal(raw_bytes(found)[: len(right)], right)
        values = q.dequantize(ends=options["ends"])[:384]
        np.testing.assert_array_equal(values, reference.quantize(joined[:384], axis)[2])
    assert (abs(f64(sums) - terms.sum(1)) <= 1e-6 * abs(terms).sum(1)).all()


@both_ways
def test_a_block_with_a_nan_or_an_infinity_becomes_nan_and_no_other(how):
    x = normal(0, (128, 128), BF16).at[3, 5].set(np.nan).at[70, 99].set(-np.inf)
    by_rows, by_columns, _ = quantize_map(None, jnp.split(x, [64], axis=1), how=how)
    spoilt = np.zeros((2, 128, 128), bool)
    spoilt[0, 3, :32] = spoilt[0, 70, 96:] = spoilt[1, :32, 5] = spoilt[1, 64:96, 99] = True
    np.testing.assert_array_equal(np.isnan([by_rows.dequantize(), by_columns.dequantize()]), spoilt)
    assert (raw_bytes(by_rows.scale) == 255).sum() == 2


def test_the_activations_and_their_derivatives_are_right():
    a, b, dy = (normal(seed, 2000) * 8 for seed in range(3))
    a = a.at[:2].set(jnp.array([-200.0, 200.0]))
    (x, y, d), s = map(f64, (a, b, dy)), expit(f64(a))
    found = [SWIGLU.forward(a, b), *SWIGLU.backward(a, b, dy)]
    found += [SQUARED_RELU.forward(a), *SQUARED_RELU.backward(a, dy)]
    right = [
        x * s * y,
        d * y * s * (1 + x * (1 - s)),
        d * x * s,
        x * x * (x > 0),
        2 * x * d * (x > 0),
    ]
    for one, other in zip(found, right, strict=True):
        np.testing.assert_allclose(one, other, rtol=2e-5, atol=2e-5)


@needs_the_kernel
def test_a_layout_that_nothing_uses_is_not_made_and_the_cost_is_declared():
    traced = jax.make_jaxpr(lambda x: quantize_map(None, [x]).by_columns)(
        jnp.ones((128, 128), BF16)
    )
    live, _ = jax.interpreters.partial_eval.dce_jaxpr(traced.jaxpr, [True, True])
    (call,) = (e for e in equations(live) if e.primitive.name == "jaxprec_pruned")
    assert (call.params["wanted"], len(call.outvars)) == ((False, True, False), 2)
    assert declaration(str(call.source_info.name_stack)) == (fused.NAME, {})


@needs_the_kernel
def test_it_can_be_mapped():
    x = normal(0, (2, 128, 128), BF16)
    found = jax.vmap(lambda x: quantize_map(None, [x], how="interpret").by_rows.dequantize())(x)
    np.testing.assert_array_equal(found, reference.quantize(x, 2)[2])


@pytest.mark.parametrize(
    ("fn", "shapes", "options", "message"),
    [
        (None, [(100, 128)], {}, "whole tiles of 128"),
        (None, [(128, 96), (128, 32)], {}, r"not widths \[96, 32\]"),
        (weighted, [(128, 192)], {"width": 128}, "Pad them"),
        (None, [(128, 128)], {"summed": True}, "need a function"),
        (None, [(128, 128)], {"counts": np.ones(1)}, "needs their ends"),
    ],
)
def test_bad_arguments_are_named(fn, shapes, options, message):
    with pytest.raises(ValueError, match=message):
        quantize_map(fn, [jnp.ones(shape, BF16) for shape in shapes], how="twin", **options)
    with pytest.raises(ValueError, match="from BF16"):
        quantize_map(None, [jnp.ones((128, 128), F32)], how="twin")


def test_the_switch_leaves_the_kernel_out(monkeypatch):
    monkeypatch.setenv(fused.SWITCH, "0")
    segments = [jnp.ones((128, 128), BF16)] * 2
    assert "jaxprec_pruned" not in str(
        jax.make_jaxpr(MXFP8.backends["xla"].quantize_joined)(segments)
    )
    with pytest.raises(ValueError, match=f"{fused.SWITCH} is 0"):
        quantize_map(None, segments)


@pytest.mark.slow
@needs_the_kernel
def test_its_check_passes_and_can_fail(xla_on_cpu, monkeypatch):
    harness = Harness(train.make_mesh(devices=jax.devices()[:1]))
    check = fused_quantizer_check(harness, MXFP8.backends["xla"])
    outcome, _ = check.run()
    assert outcome.status == "passed", outcome.detail

    tile_rows = fused.tile_rows
    monkeypatch.setattr(fused, "tile_rows", lambda shape, ends, _: tile_rows(shape, ends))
    outcome, _ = check.run()
    assert "differ from the format's rule" in outcome.detail
    assert f"{fused.SWITCH}=0" in outcome.detail


@needs_the_kernel
def test_it_runs_inside_a_shard_map_that_checks_types():
    def values(x, weights):
        by_rows = quantize_map(weighted, [x], [weights], width=128, how="interpret").by_rows
        assert jax.typeof(by_rows.scale).mat.varying == {"data"}
        return by_rows.dequantize()[:, :128]

    x, specs = normal(0, (256, 256), BF16), (jax.P("data"), jax.P())
    mesh = jax.sharding.Mesh(jax.devices()[:2], "data")
    sharded = jax.shard_map(values, mesh=mesh, in_specs=specs, out_specs=specs[0])
    found = jax.jit(sharded)(x, jnp.ones(128))
    np.testing.assert_array_equal(found, reference.quantize(x[:, :128], 1)[2])

"""Each measure of a survey, against NumPy."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxprec.formats import FORMATS
from jaxprec.matmul import Weight
from jaxprec.programs.compiler import equations
from jaxprec.sharding.layout import Layout
from jaxprec.train import make_mesh
from jaxprec.train.numerics import logits, operands, parameters, taps
from jaxprec.train.numerics.sampling import sample_of
from support.bigram import Bigram
from support.numerics import reference_losses

exhaustive = functools.partial(pytest.param, marks=pytest.mark.exhaustive)


def wide_ranging(seed, *shape, scale=1.0):
    """Over 30 binades, so that every format flushes some."""
    rng = np.random.default_rng(seed)
    return (rng.normal(size=shape) * 2.0 ** rng.uniform(-35, 0, shape) * scale).astype(jnp.bfloat16)


def measured(name, x, w, dy, sizes=None, share=1.0):
    taps_of = operands.Operands(FORMATS[name], (), share, 1.0)

    @jax.jit
    def run(x, w, dy, sizes):
        pull = jax.vjp(
            lambda p: taps_of.tapped(p, dy, x, Weight(w), sizes), jnp.zeros(operands.SIZE)
        )
        return pull[1](dy)[0]

    return operands.read_operands(np.asarray(run(x, w, dy, sizes), float)[None])[1]


@pytest.mark.parametrize("name", ["fp8", exhaustive("mxfp8"), exhaustive("fp8-block")])
def test_each_expert_is_quantized_by_itself_and_rows_past_the_last_do_not_count(name):
    sizes, w = np.array([37, 0, 140], np.int32), wide_ranging(0, 3, 40, 24)
    # FP32 holds neither's squares.
    x, dy = wide_ranging(1, 190, 40, scale=1e30), wide_ranging(2, 190, 24, scale=1e-20)
    x[:37] *= jnp.bfloat16(1e-3)
    x[177:] = dy[177:] = np.nan
    found = measured(name, x, w, dy, sizes)
    parts = {"x": [x[:37], x[37:177]], "w": list(w), "dy": [dy[:37], dy[37:177]]}
    for at, (role, own) in enumerate(parts.items()):
        expected = reference_losses(name, role, own)
        assert expected["flushed"] > 0.01
        assert {key: x[0, at] for key, x in found.items()} == pytest.approx(expected, rel=1e-4)


def test_a_sample_of_the_rows_has_the_scale_of_them_all():
    x = np.random.default_rng(0).uniform(1, 2, (256, 32)).astype(jnp.bfloat16)
    x[0, 0] = 1e9
    found = measured("fp8", x, x[1:33], np.zeros_like(x), share=0.25)
    assert found["flushed"].tolist() == [[1, 0, 0]]
    # Zeros carry no signal.
    assert found["snr_db"][0, 2] == 0


@pytest.mark.parametrize("causal", [True, exhaustive(False)])
def test_the_largest_logit_is_of_pairs_that_attend_and_takes_a_tile_at_a_time(causal, monkeypatch):
    monkeypatch.setattr(logits, "_TILE", 8)
    rng = np.random.default_rng(0)
    segments = np.array([[1] * 9 + [2] * 12, [1] * 21])
    visible = segments[:, None, :, None] == segments[:, None, None, :]
    visible &= np.tri(21, dtype=bool) | (not causal)

    @jax.jit
    def largest(q, k):
        masks = logits.in_documents(jnp.asarray(segments)), logits.under_mask(visible, (2,))
        return [logits.largest_logit(q, k, own, causal=causal, scale=0.3) for own in masks]

    for _ in range(20):
        q, k = (rng.normal(size=(2, 21, heads, 5)).astype(np.float32) for heads in (4, 2))
        scores = 0.3 * np.einsum("bqhd,bkhd->bhqk", q, k.repeat(2, 2))
        assert largest(q, k) == pytest.approx([np.where(visible, scores, -np.inf).max()] * 2, 1e-5)
    shapes = {x.aval.shape for eqn in equations(largest.trace(q, k).jaxpr) for x in eqn.outvars}
    assert not [shape for shape in shapes if shape[-2:] == (21, 21) and shape[1] > 1]


@pytest.mark.parametrize("values", [[3.0, 40.0, -7.0], [-2.5], [1e30], [5.0, np.inf]])
def test_the_largest_of_several_uses_survives_their_sum(values):
    read = jax.jit(lambda values: taps.read_peak(jax.vmap(taps.peak)(values).sum(0)))
    assert read(np.float32(values)) == np.float32(max(values))


@pytest.mark.parametrize(
    ("rows", "microbatches", "is_declared", "kept", "length", "passes"),
    [
        (16, 8, True, 4, 128, 2),
        (16, 1, True, 4, 128, 1),
        (1, 1, True, 1, 32, 1),
        (1, 1, False, 1, 128, 1),
    ],
)
def test_a_sample_is_each_devices_own_and_no_larger_than_a_microbatch_at_a_time(
    rows, microbatches, is_declared, kept, length, passes
):
    layout = Layout(Bigram(), make_mesh(data=2))
    layout.undeclared = None if is_declared else layout.undeclared
    batch = np.arange(2 * rows * 128).reshape(2, rows, 128)
    sample, *rest = sample_of(batch.reshape(-1, 128), 0.25, layout, microbatches)
    np.testing.assert_array_equal(sample, batch[:, :kept, :length].reshape(-1, length))
    assert rest == [passes, sample.size / batch.size]


def test_a_large_parameters_update_is_estimated_from_every_row_and_column():
    model, rng = Bigram(), np.random.default_rng(0)
    layout, before = Layout(model, make_mesh(data=1)), {"table": np.zeros((1024, 512), np.float32)}
    change = jax.jit(
        lambda new: parameters.squared_changes(parameters.sample(before, layout), new, layout)
    )
    for touched in (np.s_[:, 1::8], np.s_[3::8], np.s_[:]):
        after = np.zeros((1024, 512), np.float32)
        after[touched] = rng.normal(size=after[touched].shape)
        assert change({"table": after})[0] ** 0.5 == pytest.approx(np.linalg.norm(after), 0.02)

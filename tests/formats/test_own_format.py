"""A number format from outside the package: 8-bit integers, with a power of two for each 16."""

import dataclasses
import re
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxprec as jp
from jaxprec import audit, train
from jaxprec.formats import FORMATS
from jaxprec.matmul import Format, Native, Quantizing, Reference
from support import BF16, F32, normal, relative_error, with_gradients
from support.formats import grouped
from support.training import dna_batch, make_steps, read_metrics, tiny_llama

BLOCK = 16


class Integers(NamedTuple):
    data: jax.Array
    scale: jax.Array

    def dequantize(self, dtype=F32):
        repeats = np.array(self.data.shape) // self.scale.shape
        return (self.data.astype(F32) * jnp.kron(self.scale, jnp.ones(repeats))).astype(dtype)


def quantize(x, axis=-1, role="x", key=None, axes=()):
    x = jnp.moveaxis(x.astype(F32), axis, -1)
    blocks = x.reshape(*x.shape[:-1], -1, BLOCK)
    largest = jnp.abs(blocks).max(-1, keepdims=True)
    scale = jnp.ldexp(jnp.ones_like(largest), jnp.frexp(largest)[1] - 7)
    data = jnp.round(blocks / scale).clip(-127, 127).astype(jnp.int8).reshape(x.shape)
    scale = jnp.where(jnp.isfinite(blocks).all(-1), scale[..., 0], jnp.nan)
    return Integers(*(jnp.moveaxis(array, -1, axis) for array in (data, scale)))


def reference(x, axis=-1, role="x"):
    x = np.asarray(x).astype(np.float64)
    largest = np.maximum.reduceat(np.abs(x), np.arange(0, x.shape[axis], BLOCK), axis)
    scale = 2.0 ** (np.frexp(largest)[1] - 7)
    each = scale.take(np.arange(x.shape[axis]) // BLOCK, axis)
    data = np.rint(x / each).clip(-127, 127).astype(np.int8)
    return Reference(data.view(np.uint8), scale, data * each)


@dataclasses.dataclass(frozen=True)
class Portable(Quantizing):
    name: ClassVar[str] = "portable"
    block: ClassVar[int] = BLOCK

    def quantize(self, x, role, **_):
        return quantize(x, 1), quantize(x, 0)


INT8 = Format(
    name="int8",
    title="INT8",
    quantize=quantize,
    reference=reference,
    backends={"portable": Portable()},
    block_shapes=dict.fromkeys(["x", "w", "dy"], (1, BLOCK)),
    weight_bytes=2 * (1 + 4 / BLOCK),
    shard_multiple=BLOCK,
    gaussian_decibels=40,
)


@pytest.fixture(autouse=True)
def _registered():
    INT8.register()
    yield
    del FORMATS["int8"]


def test_experts_multiply_in_it():
    x, kernels, dy = normal(0, (40, 24), BF16), normal(1, (2, 24, 8)), normal(2, (40, 8))
    sizes = np.array([7, 33], np.int32)

    def product(x, kernels):
        return jp.grouped_dot(x, kernels, sizes, "int8", preferred_element_type=F32)

    y, _, dw = with_gradients(product, x, kernels, cotangent=dy)
    expected_y, _, expected_dw = grouped(INT8, x, kernels, dy, sizes)
    assert relative_error([y, dw], [expected_y, expected_dw]) < 1e-6


@pytest.mark.slow
def test_a_model_trains_in_it_on_one_device_and_under_fsdp(tmp_path):
    def losses(**axes):
        model, folder = tiny_llama("int8", num_layers=1), tmp_path / next(iter(axes))
        options = {"run_dir": folder, "mesh": train.make_mesh(**{"data": 1} | axes), "log_every": 1}
        task, batch = train.CausalLM(), dna_batch(0)
        train.fit(model, task, jp.optim.adamw(1e-2), lambda step: batch, steps=6, **options)
        return [row["loss"] for row in read_metrics(folder) if "loss" in row]

    alone, sharded = losses(data=1), losses(fsdp=2)
    assert alone[-1] < alone[0] / 2
    np.testing.assert_allclose(sharded, alone, rtol=0.02)


def test_fsdp_gathers_its_integers():
    model = tiny_llama("int8", num_layers=1)
    steps = make_steps(model, BF16, fsdp=2)
    program = str(steps.trace(steps.abstract_state, steps.place(dna_batch(0))).jaxpr)
    assert re.search(r"i8\[64,64\]\S* = all_gather", program)


def test_the_audit_measures_its_noise():
    layer = jp.nn.Linear(64, 64, matmul="int8", rngs=nnx.Rngs(0))
    report = audit.check(layer, normal(0, (64, 64)))
    assert report.layer_decibels[""] == pytest.approx(40, abs=2)
    assert "Signal to noise in INT8" in str(report)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"name": "fp8"}, "'fp8' is taken"),
        ({"name": "bf16"}, "'bf16' is taken"),
        ({"name": "int7", "backends": {"native": Native()}}, 'needs one named "portable"'),
    ],
)
def test_a_format_that_could_not_work_is_refused(changes, message):
    with pytest.raises(ValueError, match=message):
        dataclasses.replace(INT8, **changes).register()

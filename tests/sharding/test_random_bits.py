"""A step rounds gradients with bits that depend on the seed, step, layer and index alone."""

import dataclasses
import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxprec as jp
from jaxprec import train
from jaxprec.formats.nvfp4.cudnn_grouped import Cudnn
from support import BF16, F32, exhaustive, fp4_gemms
from support.nccl_ep import exchange_by_a_mock
from support.training import make_steps

pytestmark = [pytest.mark.whole_steps, pytest.mark.slow]

ROWS, LENGTH, WIDTH, LAYERS = 8, 64, 64, 4
BATCH = {"ids": np.arange(ROWS * LENGTH, dtype=np.int32).reshape(ROWS, LENGTH)}


def but_every_16th(factor, width):
    """The first of each block stays 6, so that every shard and micro-batch has the same scales."""
    return np.where(np.arange(width) % 16, factor, 1).astype(np.float32)[None, None]


class Layer(nnx.Module):
    """Its kernels are identities, and its table has an entry for each element of the batch.

    So the table's gradient is the layer's dy, as it was rounded.
    """

    sequence_parallel = context_parallel = True

    def __init__(self, is_block, rngs):
        def identity(rows, parallel):
            options = {"use_bias": False, "dtype": BF16, "matmul": "nvfp4", "parallel": parallel}
            eye = nnx.initializers.constant(np.eye(rows, WIDTH))
            return jp.nn.Linear(rows, WIDTH, kernel_init=eye, **options, rngs=rngs)

        self.table = nnx.Param(jnp.ones((ROWS * LENGTH, WIDTH)))
        self.first = identity(WIDTH, jp.nn.ColumnParallel((32, 32), 2) if is_block else None)
        self.last = identity(32, jp.nn.RowParallel()) if is_block else None

    def __call__(self, x, ids):
        y = self.first(self.table[...][ids])
        if self.last is not None:
            y = sum(jnp.split(y, 2, -1))
            y = self.last(y.astype(F32) * but_every_16th(5 / 6, y.shape[-1]))
        return x + y.astype(F32)


class ExpertLayer(nnx.Module):
    """Likewise, with each token sent to one of four experts."""

    sequence_parallel = context_parallel = True

    def __init__(self, rngs):
        eye = nnx.initializers.constant(np.tile(np.eye(WIDTH), (4, 1, 1)))
        options = {"dtype": BF16, "matmul": "nvfp4", "parallel": jp.nn.ExpertParallel()}
        kernels = jp.nn.GroupedLinear(4, WIDTH, WIDTH, kernel_init=eye, **options, rngs=rngs)
        self.table = nnx.Param(jnp.ones((ROWS * LENGTH, WIDTH)))
        self.routed = jp.nn.RoutedExperts(kernels, WIDTH, 1, capacity=1.0)

    def __call__(self, x, ids):
        chosen = (ids % 7 % 5 % 4)[..., None]
        return x + self.routed(self.table[...][ids].astype(BF16), chosen, jnp.ones(chosen.shape))


class PlainLayer(nnx.Module):
    """Likewise, with kernels that a step leaves as arrays. Each way takes a part of the table."""

    def __init__(self, rngs):
        options = {"dtype": BF16, "matmul": "nvfp4", "rngs": rngs}
        self.table = nnx.Param(jnp.ones((6, ROWS * LENGTH, WIDTH)))
        self.general = jp.nn.LinearGeneral(WIDTH, (2, 32), use_bias=False, **options)
        self.general.kernel[...] = jnp.eye(WIDTH).reshape(WIDTH, 2, 32)
        self.by_head = jp.nn.Einsum("bthd,hdk->bthk", (2, 32, 32), **options)
        self.by_head.kernel[...] = jnp.stack([jnp.eye(32)] * 2)
        self.stacked = jp.nn.Linear(WIDTH, WIDTH, use_bias=False, **options)
        self.stacked.kernel = nnx.Param(jnp.stack([jnp.eye(WIDTH)] * 2))
        self.own = nnx.Param(jnp.stack([jnp.eye(WIDTH)] * 2))

    def __call__(self, x, ids):
        rows = self.table[...][:, ids].astype(BF16)
        scan = nnx.scan(lambda layer, x: layer(x), in_axes=0, out_axes=0)
        dot = functools.partial(jp.nvfp4.dot_general, dimension_numbers=(((2,), (0,)), ((), ())))
        ys = [
            self.general(rows[0]),
            self.by_head(rows[1].reshape(*ids.shape, 2, 32)),
            *scan(self.stacked, rows[2:4]),
            *(dot(rows[4 + at], self.own[...][at]) for at in range(2)),
        ]
        return x + sum(y.reshape(x.shape).astype(F32) for y in ys)


class Model(nnx.Module):
    sequence_parallel = context_parallel = True

    def __init__(self, kind, remat):
        dense = functools.partial(Layer, kind == "block")
        layer = {"experts": ExpertLayer, "plain": PlainLayer}.get(kind, dense)
        self.layers = jp.nn.Stack([layer(nnx.Rngs(0)) for _ in range(LAYERS)], remat=remat)

    def __call__(self, ids):
        return self.layers(jnp.zeros((*ids.shape, WIDTH)), ids)


class Task(train.Task):
    sequence_parallel = context_parallel = True

    def counts(self, batch):
        return {}

    def loss(self, model, batch, counts):
        return (model(batch["ids"]) * 6 * but_every_16th(2.5 / 6, WIDTH)).sum(), {}


class Noisy(Task):
    """As with dropout, a mesh leaves it to the partitioner."""

    def loss(self, model, batch, counts):
        noise = jax.random.normal(jax.random.key(0), batch["ids"].shape)
        return super().loss(model, batch, counts)[0] + (noise * batch["ids"].astype(F32)).sum(), {}


@functools.cache
def rounding(kind, remat="none", task=Task, **options):
    """From a step's number to each layer's dx."""
    model = Model(kind, remat)
    steps = make_steps(model, task=task(), **options)
    state, batch, gradients = steps.start(model), steps.place(BATCH), jax.jit(steps.gradients)

    def at(step):
        number = jax.device_put(np.int32(step), state.step.sharding)
        layers = gradients(dataclasses.replace(state, step=number), batch, {})[0]["layers"]
        return np.stack([layers[index]["table"] for index in range(LAYERS)])

    return at


@pytest.mark.parametrize("kind", ["dense", "experts", "plain"])
def test_no_two_steps_or_layers_or_rows_share_their_bits(kind):
    dx = np.stack([rounding(kind)(step) for step in range(3)])[..., np.arange(WIDTH) % 16 > 0]
    assert set(np.unique(dx)) == {2, 3}
    assert abs(dx.mean() - 2.5) < 0.003
    for a, b in itertools.combinations(dx.reshape(-1, LENGTH * dx.shape[-1]), 2):
        assert abs((a == b).mean() - 0.5) < 0.04


@pytest.mark.exhaustive
def test_another_seed_has_other_bits():
    assert abs((rounding("dense", seed=1)(0) != rounding("dense")(0)).mean() - 15 / 32) < 0.01


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("dense", {"fsdp": 2, "context": 2, "pipeline": 2, "microbatches": 2, "remat": "full"}),
        exhaustive("dense", {"data": 2, "fsdp": 2, "tensor": 2, "microbatches": 2}),
        exhaustive("dense", {"data": 2, "fsdp": 2, "distributed_optimizer": True}),
        exhaustive("block", {"fsdp": 2, "context": 2, "tensor": 2, "microbatches": 2}),
        ("experts", {"data": 2, "expert": 2, "context": 2, "microbatches": 2, "remat": "full"}),
        exhaustive("experts", {"fsdp": 2, "tensor": 2, "pipeline": 2, "microbatches": 2}),
        ("plain", {"fsdp": 2, "pipeline": 2, "microbatches": 2, "remat": "full"}),
        exhaustive("plain", {"data": 2, "fsdp": 2, "microbatches": 2}),
        ("dense", {"fsdp": 2, "microbatches": 2, "task": Noisy}),
        exhaustive("plain", {"data": 2, "fsdp": 2, "microbatches": 2, "task": Noisy}),
    ],
)
def test_no_layout_changes_them(kind, options):
    np.testing.assert_array_equal(rounding(kind, **options)(2), rounding(kind)(2))


def test_nor_does_nccl_ep(monkeypatch):
    expected = rounding("experts")(2)
    exchange_by_a_mock(monkeypatch, 2, 2, ROWS * LENGTH // 4, 1)
    found = rounding.__wrapped__("experts", expert=2, data=1, context=2)(2)
    np.testing.assert_array_equal(found, expected)


@pytest.mark.exhaustive
@pytest.mark.parametrize(("devices", "by_nccl"), [(1, False), (2, False), (2, True)])
def test_nor_do_experts_in_slabs(monkeypatch, devices, by_nccl):
    expected, mesh = rounding("experts")(2), {"data": devices, "expert": devices}
    if by_nccl:
        exchange_by_a_mock(monkeypatch, 2, 2, ROWS * LENGTH // 4, 1)
    fp4_gemms.emulate(monkeypatch, "twin")
    for module in ("ops.experts", "nn.routed_experts"):
        monkeypatch.setattr(f"jaxprec.{module}.experts_backend", lambda *_: Cudnn())
    np.testing.assert_array_equal(rounding.__wrapped__("experts", **mesh)(2), expected)

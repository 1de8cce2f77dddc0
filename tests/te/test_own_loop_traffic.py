"""What a plain GPT's step sends between eight H100s, beside stock BF16 Flax's. Compiled only."""

import collections
import functools

import jax
import numpy as np
import pytest
from flax import nnx
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxprec as jp
from jaxprec.plan.driverless import QUICK_KERNELS
from jaxprec.plan.links import Fabric, transfer_of
from jaxprec.plan.targets import TARGETS
from support import BF16, plain_gpt, require
from support.gpu import compile_for

pytestmark = [pytest.mark.te, pytest.mark.exhaustive]
VOCABULARY, LENGTH, WIDTH, LAYERS, ROWS = 1000, 32, 128, 2, 256
COLLECTIVES = "all-gather", "all-reduce", "all-to-all", "reduce-scatter", "collective-permute"


@pytest.fixture(autouse=True)
def _as_users_promote(request):
    require(request, "transformer_engine", "te")
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


@functools.cache
def sent(precision, layout):
    """A device's bytes in a step of SGD, by collective and dtype. None is stock Flax."""
    devices = np.reshape(TARGETS["h100"].devices(8)[:8], (4, 2) if layout == "tensor" else (8, 1))
    mesh = plain_gpt.make_mesh(devices)
    stock = {} if precision else {"dtype": BF16, "by_rows": True}
    model = nnx.eval_shape(lambda: plain_gpt.GPT(VOCABULARY, LENGTH, WIDTH, LAYERS, **stock))
    graphdef, state = nnx.split(model)
    shardings = plain_gpt.shardings_of(state, mesh, layout)
    gradient_of = nnx.value_and_grad(plain_gpt.loss)
    if precision:
        gradient_of = jp.value_and_grad(plain_gpt.loss, jp.Policy.named(precision))

    def step(state, batch):
        _, grads = gradient_of(model := nnx.merge(graphdef, state), batch)
        params = nnx.state(model, nnx.Param)
        nnx.update(model, jax.tree.map(lambda w, g: w - g.astype(w.dtype), params, grads))
        return nnx.state(model)

    def placed(x, sharding=None):
        sharding = sharding or NamedSharding(mesh, P("rows"))
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)

    batch = jax.tree.map(placed, plain_gpt.make_batch(ROWS, LENGTH))
    step = jax.jit(step, out_shardings=shardings, compiler_options=QUICK_KERNELS)
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        state = jax.tree.map(placed, state, shardings)
        program = compile_for(mesh, "auto", step, state, batch, attention="tiled")
    totals = collections.Counter()
    for outer, times in program.executed():
        for inner in program.inside(outer):
            kind = inner.opcode.removesuffix("-start")
            if kind in COLLECTIVES:
                size = times * transfer_of(program, inner, Fabric.of(mesh))["nvlink"]
                shapes = program.operand_shapes(inner)
                for shape in shapes:
                    totals[kind, shape.dtype] += size * shape.bytes / sum(x.bytes for x in shapes)
    print(precision or "stock", layout, round(totals.total()), dict(totals))
    return totals


def summed(totals):
    return sum(size for (kind, _), size in totals.items() if kind != "all-gather")


@pytest.mark.parametrize(
    ("precision", "layout"), [("bf16", "data"), ("fp8", "fsdp"), ("bf16", "tensor")]
)
def test_it_sends_no_more_than_stock_flax_and_adds_nothing_narrow(precision, layout):
    ours, stock = sent(precision, layout), sent(None, layout)
    assert summed(ours) <= summed(stock)
    # XLA adds the query's, the key's and the value's `dx` before it sends them, and we after.
    assert ours.total() <= stock.total() * (1.3 if layout == "tensor" else 1)
    assert not ours["all-reduce", "bf16"] + ours["reduce-scatter", "bf16"]


def test_fp8_kernels_travel_as_bytes():
    """Once for the product and once for `dx`, from each of seven other devices."""
    assert sent("fp8", "fsdp")["all-gather", "u8"] == pytest.approx(
        2 * LAYERS * 12 * WIDTH**2 * 7 / 8
    )

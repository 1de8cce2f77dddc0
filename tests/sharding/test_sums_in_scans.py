"""Sums over the replicas inside the layers' scans, where they can run beside matmuls."""

import functools

import jax
import jax.numpy as jnp
import pytest
from flax import nnx

import jaxprec as jp
from jaxprec import train
from jaxprec.programs.compiler import equations
from support import relative_error
from support.training import dna_batch, make_steps, step_gradients

pytestmark = [
    pytest.mark.whole_steps,
    pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="XLA:CPU lets such sums race"),
]

BATCH = dna_batch(0, rows=12)


class Block(nnx.Module):
    sequence_parallel = True

    def __init__(self, rngs):
        self.up = jp.nn.Linear(32, 70, rngs=rngs)
        self.down = jp.nn.Linear(70, 32, parallel=jp.nn.GatheredOnce(), rngs=rngs)

    def __call__(self, x):
        return x + self.down(jnp.tanh(self.up(x)))


class Model(nnx.Module):
    sequence_parallel = True

    def __init__(self, preset, uses):
        rngs, self.uses = nnx.Rngs(0), uses
        self.embed = jp.nn.Embed(96, 32, rngs=rngs)
        self.layers = jp.nn.Stack([Block(rngs) for _ in range(5)], remat="full")
        jp.apply_policy(self, jp.Policy.named(preset))

    def __call__(self, input_ids, segment_ids):
        x = self.layers(self.embed(input_ids))
        if self.uses == "once":
            return self.embed.attend(x).astype(jnp.float32)
        x = self.layers(x)
        blocks = [layer for _, layer in nnx.iter_modules(self) if isinstance(layer, Block)]
        gain = sum(block.up.kernel[...].astype(jnp.float32).sum() for block in blocks)
        return self.embed.attend(x).astype(jnp.float32) * (1 + gain / 1000)


@pytest.fixture
def replicas_apart(monkeypatch):
    monkeypatch.setattr("jaxprec.parallel.mesh.nvlink_domain", lambda device: device.id // 2)


@functools.cache
def on_one_device(preset, uses):
    return step_gradients(Model(preset, uses), BATCH, "float32" if preset == "fp32" else "bfloat16")


@pytest.mark.usefixtures("replicas_apart")
@pytest.mark.parametrize(
    ("preset", "distributed", "microbatches", "uses"),
    [
        ("fp32", True, 1, "thrice"),
        ("fp32", False, 3, "once"),
        pytest.param("fp32", True, 3, "thrice", marks=pytest.mark.slow),
        pytest.param("mxfp8", True, 1, "once", marks=pytest.mark.exhaustive),
        pytest.param("bf16", True, 3, "once", marks=pytest.mark.exhaustive),
    ],
)
def test_the_gradients_are_one_devices(preset, distributed, microbatches, uses):
    options = {"distributed_optimizer": distributed, "microbatches": microbatches}
    dtype, exact = "float32" if preset == "fp32" else "bfloat16", on_one_device("fp32", uses)
    found = step_gradients(Model(preset, uses), BATCH, dtype, data=2, fsdp=2, **options)
    limit = 1e-6 if preset == "fp32" else 2 * relative_error(on_one_device(preset, uses), exact)
    assert relative_error(found, exact) < limit


def sent_by_scans(**options):
    """For each outermost scan, its length and the kinds of its collectives over `data`."""
    steps = make_steps(Model("bf16", "once"), "bfloat16", data=2, fsdp=2, **options)
    counts = train.CausalLM().counts(BATCH)
    program = jax.jit(steps.gradients).trace(steps.abstract_state, BATCH, counts).jaxpr
    step = next(x for x in equations(program) if x.primitive.name == "shard_map")
    return [
        (
            scan.params["length"],
            {
                x.primitive.name
                for x in equations(scan.params["jaxpr"])
                if "data" in x.params.get("axis_name", ())
            },
        )
        for scan in step.params["jaxpr"].eqns
        if scan.primitive.name == "scan"
    ]


def test_each_layer_gathers_its_weights_in_the_forward_scan_and_sums_in_the_backward_one():
    assert sent_by_scans(distributed_optimizer=True) == [(5, {"all_gather"}), (5, {"all_to_all"})]
    assert sent_by_scans() == [(5, set()), (5, {"all_to_all", "all_gather"})]


def test_only_across_domains_is_the_last_microbatch_apart_and_only_it_sums(request):
    options = {"distributed_optimizer": True, "microbatches": 3}
    assert sent_by_scans(**options) == [(3, set())]
    request.getfixturevalue("replicas_apart")
    assert sent_by_scans(**options) == [(2, set()), (5, set()), (5, {"all_to_all"})]

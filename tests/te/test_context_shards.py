"""Context parallelism, compiled for Hopper."""

import functools

import pytest
from flax import nnx

import jaxprec as jp
from jaxprec import models, train
from jaxprec.plan.targets import TARGETS
from support import exhaustive
from support.gpu import compile_step
from support.hlo import Program
from support.training import NEMOTRON

pytestmark = pytest.mark.te
LENGTH = 3 * 2**15
SIZES = {"hidden_size": 512, "num_heads": 4, "num_kv_heads": 2, "head_dim": 128, "pattern": "M*"}
SIZES |= {"mamba_heads": 16, "mamba_head_dim": 64, "state_size": 128, "chunk_size": 128}


@functools.cache
def compiled(shards, **kernels):
    config = models.NemotronHConfig(**NEMOTRON | SIZES | {"mtp_depth": 0})
    policy = jp.Policy.named("bf16")
    model = nnx.eval_shape(lambda: models.NemotronH(config, policy=policy, rngs=nnx.Rngs(0)))
    mesh = train.make_mesh(data=1, context=shards, devices=TARGETS["h100"].devices(shards))
    return compile_step(model, mesh, (1, LENGTH), **kernels)


@pytest.mark.parametrize(("shards", "heads"), [exhaustive(4, 1), exhaustive(3, 2)])
def test_fused_kernels_get_whole_sequences_and_memory_falls_with_the_shards(shards, heads):
    sharded, alone = compiled(shards), compiled(1)
    calls = [x for x in Program(sharded).named.values() if "fused_attn_forward" in x.target]
    assert [str(x.shapes[0]) for x in calls] == [f"bf16[1,{LENGTH},{heads},128]"]
    own, whole = (x.memory_analysis().temp_size_in_bytes for x in (sharded, alone))
    assert own <= 1.25 / shards * whole

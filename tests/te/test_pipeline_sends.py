"""A pipeline's step, compiled for a host of H100s."""

import pytest
from flax import nnx

import jaxprec as jp
from jaxprec import models, train
from jaxprec.plan.targets import TARGETS
from jaxprec.recipe.load import load_recipe
from support.gpu import compile_step
from support.hlo import Program

pytestmark = [pytest.mark.te, pytest.mark.slow]

TOKENS = WIDTH = 1024


def test_each_send_has_layers_beside_it_and_no_buffer_is_copied():
    config = models.LlamaConfig(
        hidden_size=WIDTH, intermediate_size=2048, num_layers=8, num_heads=8
    )
    policy = jp.Policy.named("bf16")
    model = nnx.eval_shape(lambda: models.Llama(config, policy=policy, rngs=nnx.Rngs(0)))
    mesh = train.make_mesh(data=1, pipeline=2, fsdp=4, devices=TARGETS["h100"].devices(8))
    options = {
        "microbatches": 4,
        "xla_options": load_recipe("deepseek-v3-h100", ["benchmark=true"]).runtime.xla,
    }
    program = Program(compile_step(model, mesh, (16, TOKENS), backend="portable", **options))
    (ticks,) = (x for x in program.computations[program.entry] if x.opcode == "while")
    assert ticks.trips == 4 + 2 + 2 - 2
    in_flight, beside = 0, set()
    for instruction in (x for name in ticks.called for x in program.computations[name]):
        in_flight += instruction.opcode == "collective-permute-start"
        in_flight -= instruction.opcode == "collective-permute-done"
        if in_flight and instruction.opcode == "while":
            beside.add(instruction.scope.split("/")[-2])
    assert {"stage_forward_0", "stage_backward_0"} <= beside
    copies = [x for name in ticks.called for x, _ in program.executed(name) if x.opcode == "copy"]
    assert max(x.shapes[0].size for x in copies) <= TOKENS * WIDTH

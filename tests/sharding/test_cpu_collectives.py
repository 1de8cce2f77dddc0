"""Steps on several CPU devices. A failure here can abort the process."""

import jax
import numpy as np
import pytest

from jaxprec.models import Llama, LlamaConfig
from support import BF16
from support.training import TINY, dna_batch, make_steps, randomised


@pytest.mark.skipif(jax.__version_info__ >= (0, 12), reason="only older versions were seen to race")
def test_many_sharded_steps_neither_hang_nor_go_astray():
    model = randomised(Llama, LlamaConfig(**TINY, num_kv_heads=1), "bf16")
    steps = make_steps(model, BF16, fsdp=8)
    state, batch = steps.start(model), steps.place(dna_batch(0, rows=24))
    step, losses = steps.trace(state, batch).lower().compile(), []
    for _ in range(20):
        state, metrics = step(state, batch)
        losses.append(float(metrics["loss"]))
    assert metrics["skipped_steps"] == 0
    assert np.mean(losses[-5:]) < losses[0] / 2

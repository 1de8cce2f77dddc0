"""The time and memory that the audit takes on a training step of 100M parameters.

python benchmarks/audit.py [POLICY] [--tokens N]
"""

import argparse
import resource
import time

import jax
import numpy as np
from flax import nnx

import jaxprec as jp
from jaxprec import audit, models
from jaxprec.train import CausalLM, make_mesh
from jaxprec.train.step import Steps

CONFIG = models.LlamaConfig(
    vocab_size=16384, hidden_size=768, intermediate_size=2048, num_layers=11, num_heads=12
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("policy", nargs="?", default="bf16")
    parser.add_argument("--tokens", type=int, default=512)
    options = parser.parse_args()
    policy, rng = jp.Policy.named(options.policy), np.random.default_rng(0)

    model = nnx.eval_shape(lambda: models.Llama(CONFIG, policy=policy, rngs=nnx.Rngs(0)))
    mesh = make_mesh(data=1, devices=jax.devices()[:1])
    steps = Steps(model, CausalLM(), jp.optim.adamw(3e-4), mesh, grad_dtype=policy.grad_dtype)

    def initial(path: tuple, x: jax.ShapeDtypeStruct) -> jax.Array:
        value = np.zeros(x.shape, x.dtype)
        if path[0].name == "params":
            value += 1 if x.ndim == 1 else 0.02 * rng.standard_normal(x.shape, np.float32)
        return jax.device_put(value, x.sharding)

    state = jax.tree.map_with_path(initial, steps.abstract_state)
    ids = rng.integers(CONFIG.vocab_size, size=(2, options.tokens // 2 + 1), dtype=np.int32)
    batch = {"input_ids": ids[:, :-1], "labels": ids[:, 1:], "segment_ids": ids[:, 1:] * 0 + 1}

    start, start_cpu = time.perf_counter(), time.process_time()
    report = audit.check(steps.train, state, steps.place(batch))
    seconds, cpu_seconds = time.perf_counter() - start, time.process_time() - start_cpu
    print(report)
    print(
        f"{sum(x.size for x in jax.tree.leaves(state.params)) / 1e6:.0f}M parameters, "
        f"{options.tokens} tokens, {options.policy}: {seconds:.0f} s, {cpu_seconds:.0f} s of CPU, "
        f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6:.1f} GB at the peak"
    )


if __name__ == "__main__":
    main()

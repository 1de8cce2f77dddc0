"""The models and batches that the rivals share."""

import dataclasses
from typing import Any

import numpy as np

from jaxprec.recipe.build import Experiment
from jaxprec.recipe.schema import Recipe

# Every rival clips the gradient's norm, and then takes an AdamW step.
LEARNING_RATE, BETAS, WEIGHT_DECAY, CLIP_NORM = 1e-4, (0.9, 0.95), 0.1, 1.0


@dataclasses.dataclass(frozen=True)
class Work:
    model: dict[str, Any]
    rows: int
    length: int
    target_with_bf16: float = 1.25
    """Our speed over a rival's, on a device with BF16 instructions. On others the target is 1."""

    @property
    def is_masked(self) -> bool:
        return self.model["name"] == "esm2"

    def experiment(self, preset: str) -> Experiment:
        optimizer = {
            "learning_rate": LEARNING_RATE,
            "final_learning_rate": LEARNING_RATE,
            "warmup_steps": 0,
            "b1": BETAS[0],
            "b2": BETAS[1],
            "weight_decay": WEIGHT_DECAY,
            "clip_norm": CLIP_NORM,
        }
        recipe = {
            "run_dir": "unused",
            "model": self.model,
            "data": {"path": "unread", "seq_len": self.length},
            "train": {"steps": 1000, "batch_size": self.rows},
            "optimizer": optimizer,
            "precision": {"preset": preset},
        }
        return Experiment(Recipe.model_validate(recipe))

    def batch(self) -> dict[str, np.ndarray]:
        """Each row is one document, so that no rival needs more than a causal mask."""
        rng, shape = np.random.default_rng(0), (self.rows, self.length)
        ids = rng.integers(4, 24 if self.is_masked else 256, shape, np.int32)
        if self.is_masked:
            selected = rng.random(shape) < 0.15
            ids, labels = np.where(selected, 32, ids), np.where(selected, ids, -100)
        else:
            labels = np.pad(ids[:, 1:], ((0, 0), (0, 1)), constant_values=-100)
        return {"input_ids": ids, "labels": labels, "segment_ids": np.ones_like(ids)}


def _transformer(name: str, hidden: int, inner: int, layers: int, heads: int) -> dict[str, Any]:
    sizes = {"hidden_size": hidden, "intermediate_size": inner}
    return {"name": name, **sizes, "num_layers": layers, "num_heads": heads}


_EXPERTS = {"num_experts": 16, "experts_per_token": 2, "expert_size": 128}
_DEEPSEEK = {
    **_transformer("deepseek_v3", 256, 704, 4, 4),
    **_EXPERTS,
    "query_rank": 96,
    "kv_rank": 64,
    "plain_head_dim": 32,
    "rotary_head_dim": 16,
    "value_head_dim": 32,
    "expert_groups": 4,
    "groups_per_token": 2,
}
_NEMOTRON = {
    "name": "nemotron_h",
    "hidden_size": 256,
    "pattern": "MEM*EME",
    "num_heads": 4,
    "num_kv_heads": 2,
    "head_dim": 64,
    "mamba_heads": 8,
    "mamba_groups": 2,
    "state_size": 64,
    "chunk_size": 64,
    **_EXPERTS,
    "shared_expert_size": 256,
}
WORKS = {
    "llama-1m": Work(_transformer("llama", 128, 448, 4, 4), 8, 256),
    "llama-25m": Work(_transformer("llama", 512, 1344, 8, 8), 2, 1024),
    "esm2-8m": Work(_transformer("esm2", 320, 1280, 6, 20), 4, 512),
    "deepseek-v3": Work(_DEEPSEEK, 4, 512),
    "nemotron-h": Work(_NEMOTRON, 4, 512, target_with_bf16=1.5),
}

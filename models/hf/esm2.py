"""`EsmForMaskedLM` with rotary positions."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxprec.models.esm2 import Esm2, Esm2Config
from jaxprec.models.hf.architecture import Architecture, Stored, dense, norm
from jaxprec.models.hf.options import REQUIRED, Options, write_fields

_EMBEDDING, _HEAD = "esm.embeddings.word_embeddings.weight", "lm_head.decoder.weight"
# Our field, then transformers' key, its type and its default.
_FIELDS = {
    "vocab_size": ("vocab_size", int, REQUIRED),
    "hidden_size": ("hidden_size", int, 768),
    "intermediate_size": ("intermediate_size", int, 3072),
    "num_layers": ("num_hidden_layers", int, 12),
    "num_heads": ("num_attention_heads", int, 12),
    "rope_theta": ("rope_theta", float, 1e4),
    "norm_eps": ("layer_norm_eps", float, 1e-12),
    "token_dropout": ("token_dropout", bool, False),
    "mask_token_id": ("mask_token_id", int, REQUIRED),
    "tie_embeddings": ("tie_word_embeddings", bool, True),
    "init_std": ("initializer_range", float, 0.02),
}
# The one value that we implement, and transformers' default.
_FIXED = {
    "position_embedding_type": ("rotary", "absolute"),
    "hidden_act": ("gelu", "gelu"),
    "hidden_dropout_prob": (0.0, 0.1),
    "attention_probs_dropout_prob": (0.0, 0.1),
    "emb_layer_norm_before": (False, False),
    "is_folding_model": (False, False),
    "is_decoder": (False, False),
    "add_cross_attention": (False, False),
}


class Esm2Checkpoint(Architecture):
    name = "esm2"
    model_type = "esm"
    class_name = "EsmForMaskedLM"
    model = Esm2
    carried = ("esm.contact_head.*",)
    unused = ("*.rotary_embeddings.inv_freq", "esm.embeddings.position_*")

    def read_config(self, options: Options) -> Esm2Config:
        for key, (supported, default) in _FIXED.items():
            options.only(key, supported, default=default)
        options.take("max_position_embeddings", int, None)
        return Esm2Config(**options.take_fields(_FIELDS))

    def write_config(self, config: Esm2Config) -> dict[str, Any]:
        options = write_fields(config, _FIELDS)
        return options | {key: value for key, (value, _) in _FIXED.items()} | {"pad_token_id": 1}

    def tensors(self, config: Esm2Config) -> Iterator[Stored]:
        yield Stored("embed/embedding", (_EMBEDDING,))
        for index in range(config.num_layers):
            ours, theirs = f"layers/{index}", f"esm.encoder.layer.{index}"
            yield from norm(f"{ours}/attention_norm", f"{theirs}.attention.LayerNorm", bias=True)
            yield from norm(f"{ours}/mlp_norm", f"{theirs}.LayerNorm", bias=True)
            for path, modules in {
                "attention/qkv": [f"attention.self.{part}" for part in ("query", "key", "value")],
                "attention/out": ["attention.output.dense"],
                "mlp/up": ["intermediate.dense"],
                "mlp/down": ["output.dense"],
            }.items():
                yield from dense(f"{ours}/{path}", {f"{theirs}.{m}": 1 for m in modules}, bias=True)
        yield from norm("norm", "esm.encoder.emb_layer_norm_after", bias=True)
        yield from dense("head/dense", {"lm_head.dense": 1}, bias=True)
        yield from norm("head/norm", "lm_head.layer_norm", bias=True)
        yield Stored("head/bias", ("lm_head.bias",))
        if not config.tie_embeddings:
            yield Stored("head/decoder/kernel", (_HEAD,))

    def tied(self, config: Esm2Config) -> dict[str, str]:
        return {_HEAD: _EMBEDDING} if config.tie_embeddings else {}

    def derived(self, config: Esm2Config) -> dict[str, np.ndarray]:
        width = config.hidden_size // config.num_heads
        frequencies = (config.rope_theta ** -(np.arange(0, width, 2) / width)).astype(np.float32)
        name = "esm.encoder.layer.{}.attention.self.rotary_embeddings.inv_freq"
        return {name.format(index): frequencies for index in range(config.num_layers)}

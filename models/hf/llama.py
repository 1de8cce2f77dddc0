"""`LlamaForCausalLM`."""

from collections.abc import Iterator
from typing import Any

from jaxprec.models.hf.architecture import Architecture, Stored, dense, norm
from jaxprec.models.hf.options import REQUIRED, Options
from jaxprec.models.hf.rope import read_rope, write_rope
from jaxprec.models.llama import Llama, LlamaConfig

# Our field, then transformers' key, its type and its default.
_FIELDS = {
    "vocab_size": ("vocab_size", int, REQUIRED),
    "hidden_size": ("hidden_size", int, REQUIRED),
    "intermediate_size": ("intermediate_size", int, REQUIRED),
    "num_layers": ("num_hidden_layers", int, REQUIRED),
    "num_heads": ("num_attention_heads", int, REQUIRED),
    "num_kv_heads": ("num_key_value_heads", int, None),
    "head_dim": ("head_dim", int, None),
    "norm_eps": ("rms_norm_eps", float, 1e-6),
    "attention_bias": ("attention_bias", bool, False),
    "mlp_bias": ("mlp_bias", bool, False),
    "tie_embeddings": ("tie_word_embeddings", bool, False),
    "init_std": ("initializer_range", float, 0.02),
}


class LlamaCheckpoint(Architecture):
    model_type = "llama"
    class_name = "LlamaForCausalLM"
    model = Llama
    tied_head = "lm_head.weight"
    unused = ("*.rotary_emb.inv_freq",)

    def read_config(self, options: Options) -> LlamaConfig:
        options.only("hidden_act", "silu")
        options.only("attention_dropout", 0.0)
        options.only("rope_interleaved", False)
        options.only("is_llama_config", True)
        # It chose how the matmuls were once sliced, not what they give.
        options.take("pretraining_tp", int, 1)
        theta, scaling = read_rope(options, options.take("max_position_embeddings", int, 2048))
        return LlamaConfig(**options.take_fields(_FIELDS), rope_theta=theta, rope_scaling=scaling)

    def write_config(self, config: LlamaConfig) -> dict[str, Any]:
        options = {key: getattr(config, field) for field, (key, *_) in _FIELDS.items()}
        options |= {"num_key_value_heads": config.kv_heads, "head_dim": config.head_width}
        if scaling := config.rope_scaling:
            options["max_position_embeddings"] = int(
                scaling.original_max_positions * scaling.factor
            )
        return options | {"hidden_act": "silu"} | write_rope(config.rope_theta, scaling)

    def tensors(self, config: LlamaConfig) -> Iterator[Stored]:
        yield Stored("embed/embedding", ("model.embed_tokens.weight",))
        heads = {"q": config.num_heads, "k": config.kv_heads, "v": config.kv_heads}
        for index in range(config.num_layers):
            ours, theirs = f"layers/{index}", f"model.layers.{index}"
            qkv = {f"{theirs}.self_attn.{part}_proj": count for part, count in heads.items()}
            gate_up = {f"{theirs}.mlp.gate_proj": 1, f"{theirs}.mlp.up_proj": 1}
            yield from norm(f"{ours}/attention_norm", f"{theirs}.input_layernorm", bias=False)
            yield from norm(f"{ours}/mlp_norm", f"{theirs}.post_attention_layernorm", bias=False)
            for path, modules, bias in [
                ("attention/qkv", qkv, config.attention_bias),
                ("attention/out", {f"{theirs}.self_attn.o_proj": 1}, config.attention_bias),
                ("mlp/gate_up", gate_up, config.mlp_bias),
                ("mlp/down", {f"{theirs}.mlp.down_proj": 1}, config.mlp_bias),
            ]:
                yield from dense(f"{ours}/{path}", modules, bias=bias)
        yield from norm("norm", "model.norm", bias=False)
        if not config.tie_embeddings:
            yield Stored("head/kernel", (self.tied_head,))

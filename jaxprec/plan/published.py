"""NVIDIA's measurements, from Megatron-Bridge's performance summaries and BioNeMo's recipe."""

_LLAMA_3_8B, _OPENGENOME2 = (8.0, 128256, 8192), (7.0, 256, 8192)
_DEEPSEEK_V3, _ULTRA = (682.6, 129280, 4096), (560.5, 131072, 8192)
_TOKENS_PER_SECOND = {
    (_LLAMA_3_8B, "H100", "fp8"): 14451,
    (_LLAMA_3_8B, "GB200", "fp8"): 31508,
    (_LLAMA_3_8B, "GB200", "mxfp8"): 29789,
    (_LLAMA_3_8B, "GB300", "fp8"): 37556,
    (_LLAMA_3_8B, "GB300", "mxfp8"): 36108,
    (_OPENGENOME2, "H100", "bf16"): 9927,
    (_DEEPSEEK_V3, "GB200", "mxfp8"): 4912,
    (_DEEPSEEK_V3, "GB300", "mxfp8"): 6422,
    (_ULTRA, "GB200", "mxfp8"): 2528,
    (_ULTRA, "GB300", "mxfp8"): 3552,
}


def published_rate(
    parameters: int, vocabulary: int | None, length: int | None, gpu: str, preset: str
) -> int | None:
    """The best tokens a second a GPU for a model of this size, whatever its batch and mesh."""
    model: tuple = round(parameters / 1e9, 1), vocabulary, length
    return _TOKENS_PER_SECOND.get((model, gpu, preset))

# OpenGenome2's Llama as BioNeMo's FP8 variant trains it on 48 H100s: blockwise FP8 in all but the
# first and last layers and the head, a row a GPU at a time, and FP32 gradients and Adam state.
# Give it data with data.path=FILE, or set benchmark=true. og2-7b says how its loss and its rows
# depart from the original's.
#
# BioNeMo publishes 9,927 tokens a second a GPU for its BF16 run: precision.preset=bf16. That run
# takes two rows at a time, which here would need some of each layer computed again.

extends: og2-7b.yaml
hardware: h100

train:
  microbatches: 8

precision:
  preset: fp8-block
  grad_dtype: fp32
  moment_dtype: fp32

mesh:
  data: 6

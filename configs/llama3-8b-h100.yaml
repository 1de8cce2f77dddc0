# Llama 3 8B on 8 H100s, a row a GPU at a time. NVIDIA publishes 14,451 tokens a second a GPU for
# this set-up; benchmark=true measures the same.
#
# Where this departs from the original, besides what llama3-8b lists:
# - The original computes 5 layers again. With sharded weights, none needs to be.

extends: llama3-8b.yaml
hardware: h100

model:
  # cuBLAS's FP8 GEMM cannot work in place on what a scan keeps, so a scan would copy it.
  scan_layers: false

# Nemotron 3 Ultra as Megatron-Bridge's performance recipe runs it on 256 GB300s, in four racks:
# TP 1 x GTP 64 x DP 4, and EP 64. Give it data with data.path=FILE, or set benchmark=true.
#
# Where this departs from the original, besides what nemotron-3-ultra lists:
# - The original computes only the experts' activation again. This keeps the matmuls' products, and
#   computes all else again: norms, activations, attention's core and the dispatch.
# - The experts' buffers have a fixed capacity, 1.5 times an even load. The original sizes them anew
#   each step.
# - XLA captures CUDA graphs by kind of operation, not by module. As in the original, collectives
#   and Transformer Engine's expert kernels stay outside them.
# - Activations are offloaded for several layers at once, not one at a time.

extends: nemotron-3-ultra.yaml
hardware: gb300

model:
  remat: keep_matmuls
  offload_above: 500000000

optimizer:
  distributed: true

precision:
  moment_dtype: fp32

kernels:
  norm: cudnn
  exchange: nccl
  experts: cudnn
  cuda_graphs: [fusion, cublas, cublaslt, cudnn]

runtime:
  environment:
    # Pinned GiB for offloaded activations. XLA's default is 64.
    XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB: 210

# Nemotron 3 Ultra as Megatron-Bridge's performance recipe runs it on 256 GB300s, in four racks:
# TP 1 x GTP 64 x DP 4, and EP 64. Give it data with data.path=FILE, or set benchmark=true.
#
# Where this departs from the original, besides what nemotron-3-ultra lists:
# - The original offloads the experts' activations, and computes only their ReLU again. The host's
#   link would need longer for those than the step takes, so this sends the experts' rows and
#   multiplies them again. Norms, activations and Mamba-2's scan are computed again too.
# - The experts' buffers have a fixed capacity, 1.5 times an even load. The original sizes them anew
#   each step.
# - XLA captures CUDA graphs by kind of operation, not by module. As in the original, collectives
#   and Transformer Engine's expert kernels stay outside them.

extends: nemotron-3-ultra.yaml
hardware: gb300

model:
  remat: keep_dense

optimizer:
  distributed: true

precision:
  moment_dtype: fp32

kernels:
  norm: cudnn
  exchange: nccl
  experts: cudnn
  cuda_graphs: [fusion, cublas, cublaslt, cudnn]

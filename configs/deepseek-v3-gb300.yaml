# DeepSeek-V3 after Megatron-Bridge's performance recipe for 256 GB300s, in four racks. Give it data
# with data.path=FILE, or set benchmark=true.
#
# Where this departs from the original, besides what deepseek-v3 lists:
# - The original is a pipeline of 2 devices with 8 stages each, and EP 32. This is GTP 64 x DP 4, with
#   EP 64, whose bound is 15% higher. For the original's layout, add
#   mesh.pipeline=2 mesh.expert=32 train.microbatches=32.
# - The original computes nothing again. This keeps the matmuls' products and computes the rest.
# - Attention's core is BF16, not FP8, and the exchange is NCCL EP, not HybridEP.
# - CUDA graphs leave out collectives and the expert kernels; the original captures the whole step.

extends: deepseek-v3.yaml
hardware: gb300

model:
  remat: keep_matmuls

# With no mesh.pipeline, these have no effect.
pipeline:
  stages_per_device: 8
  # The last stage also has the predictor, and the head twice.
  split: [4, 4, 4, 4, 4, 4, 4, 4, 4, 4, 4, 4, 4, 4, 4, 1]

optimizer:
  distributed: true

precision:
  overrides: {head: mxfp8}

kernels:
  norm: cudnn
  exchange: nccl
  experts: cudnn
  cuda_graphs: [fusion, cublas, cublaslt, cudnn]

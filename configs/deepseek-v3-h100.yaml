# DeepSeek-V3 on 1,024 H100s in blockwise FP8, after Megatron-Bridge's performance recipe: a pipeline
# of 8 devices with 2 stages each, TP 2 and EP 64. Give it data with data.path=FILE, or set
# benchmark=true.
#
# Where this departs from the original, besides what deepseek-v3 lists:
# - The original computes only the MLPs and attention's up-projections again. This computes whole
#   layers again.
# - The first stage has a fifth layer, and the last has none, which halves the time spent idle.
# - The exchange is XLA's all-to-all, not HybridEP.

extends: deepseek-v3.yaml
hardware: h100

train:
  steps: 220500
  batch_size: 16384
  microbatches: 256

optimizer:
  decay_steps: 218500
  distributed: true

precision:
  preset: fp8-block

runtime:
  environment:
    NCCL_MNNVL_ENABLE: null

mesh:
  data: 2
  pipeline: 8
  # The experts are sharded over both: 64 ways.
  expert: 32
  tensor: 2

pipeline:
  stages_per_device: 2
  # The three dense layers send no tokens over the network, and so take a third of the time.
  split: [5, 4, 4, 4, 4, 4, 4, 4, 4, 4, 4, 4, 4, 4, 4, 0]
  # Or each matmul's weights would cross the network.
  gather_once: true

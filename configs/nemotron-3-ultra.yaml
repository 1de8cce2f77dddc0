# Nemotron 3 Ultra: 549.31B parameters and 11.2B for multi-token prediction, on 256 GPUs.
# Give it data with data.path=FILE.
#
# Where this departs from the original:
# - Tokens are bytes, which leaves most of the vocabulary idle. init_from brings a real tokenizer.
# - There is no tensor parallelism and no host offload; whole layers are computed again instead.
# - Adam's moments are BF16. For the original's FP32: precision.moment_dtype=fp32.
# - Routing is learned; the original's benchmarks force it to be even, as benchmark=true does.
# - The lengths of the schedule's three phases are ours.

model:
  name: nemotron_h
  vocab_size: 131072
  hidden_size: 8192
  pattern: "MEMEMEM*EMEMEM*EMEMEMEM*EMEMEMEM*EMEMEM*EMEMEMEM*EMEMEMEM*EMEMEM*EMEMEMEM*EMEMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME"
  num_heads: 64
  num_kv_heads: 2
  head_dim: 128
  mamba_heads: 256
  mamba_head_dim: 64
  mamba_groups: 8
  state_size: 128
  num_experts: 512
  experts_per_token: 22
  routed_scale: 5.0
  expert_capacity: 1.5
  expert_size: 5120
  latent_size: 2048
  shared_expert_size: 10240
  mtp_depth: 2
  mtp_pattern: "*E"
  init_std: 0.0099
  remat: full

task:
  mtp_weight: 0.3
  balance_weight: 1e-4
  bias_rate: 1e-3

data:
  path: null
  eval_fraction: 0.001
  seq_len: 8192

train:
  steps: 100000
  batch_size: 256

optimizer:
  learning_rate: 8e-4
  warmup_steps: 2000
  stable_steps: 78000
  decay: linear
  decay_steps: 20000
  final_learning_rate: 8e-6

precision:
  preset: mxfp8

mesh:
  data: 4
  expert: 64

eval:
  batches: 8

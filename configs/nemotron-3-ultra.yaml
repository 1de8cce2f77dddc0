# Nemotron 3 Ultra: 549.31B parameters and 11.2B for multi-token prediction, on 256 GPUs.
# Give it data with data.path=FILE. It needs no Transformer Engine, and fits GB200s by keeping BF16
# moments and computing whole layers again. nemotron3-ultra-* add the original's settings.
#
# Where this departs from the original:
# - Tokens are bytes, which leaves most of the vocabulary idle. init_from brings a real tokenizer.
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
  # As in Megatron, only biases and other vectors are spared.
  no_decay: []

precision:
  preset: mxfp8

runtime:
  xla:
    # Start each gather early, and finish each reduction late, behind other layers' arithmetic.
    xla_gpu_enable_latency_hiding_scheduler: true
    # Collectives still queue on their stream, but several can be started ahead.
    xla_gpu_experimental_parallel_collective_overlap_limit: 8
    # With it, scheduling takes many minutes.
    xla_gpu_enable_analytical_sol_latency_estimator: false
    # cuBLAS takes the few matmuls that are not Transformer Engine's, with nothing to compile.
    xla_gpu_enable_triton_gemm: false
    # XLA overestimates the memory that is in use, and would run attention's backward pass thrice.
    xla_disable_hlo_passes: rematerialization
  environment:
    XLA_CLIENT_MEM_FRACTION: 0.9
    # NVLink between a rack's trays, which needs the second as well.
    NCCL_MNNVL_ENABLE: 1
    NCCL_CUMEM_ENABLE: 1
    # Gradients are added on the GPUs, in FP32, so the switches' buffers would lie idle.
    NCCL_NVLS_ENABLE: 0

mesh:
  data: 4
  expert: 64

eval:
  batches: 8

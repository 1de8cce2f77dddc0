# Llama 3 8B: 8,030,261,248 parameters on 8 GPUs, in per-tensor FP8, with the batch, optimizer and
# precision of Megatron-Bridge's performance recipe. Give it data with data.path=FILE, or set
# benchmark=true. It needs no Transformer Engine. llama3-8b-h100, -gb200 and -gb300 have the
# original's micro-batches, and unroll the layers, which is faster to run and slower to compile.
#
# Where this departs from the original:
# - Tokens are bytes, which leaves most of the vocabulary idle. init_from brings a real tokenizer.
# - Weights are sharded over the 8 GPUs and gathered for each matmul. The original keeps a whole
#   copy on each, and shards only the optimizer's state.

hardware: h100

model:
  name: llama
  vocab_size: 128256
  hidden_size: 4096
  intermediate_size: 14336
  num_layers: 32
  num_heads: 32
  num_kv_heads: 8
  rope_theta: 500000
  norm_eps: 1e-5
  init_std: 0.01

data:
  path: null
  eval_fraction: 0.001
  seq_len: 8192

train:
  steps: 1168251
  batch_size: 128
  microbatches: 16

optimizer:
  learning_rate: 3e-4
  warmup_steps: 2000
  decay_steps: 1166251
  final_learning_rate: 3e-5
  eps: 1e-5
  # As in Megatron, only biases and other vectors are spared.
  no_decay: []

precision:
  preset: fp8
  moment_dtype: fp32

runtime:
  xla:
    # nemotron-3-ultra says what these are for.
    xla_gpu_enable_latency_hiding_scheduler: true
    xla_gpu_experimental_parallel_collective_overlap_limit: 8
    xla_gpu_enable_triton_gemm: false
    xla_disable_hlo_passes: rematerialization
    # Tells the scheduler how long a matmul and a collective take.
    xla_gpu_enable_analytical_sol_latency_estimator: true
  environment:
    XLA_CLIENT_MEM_FRACTION: 0.9

mesh:
  data: 1
  fsdp: 8

eval:
  batches: 8

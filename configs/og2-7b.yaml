# BioNeMo's OpenGenome2 Llama: 6,981,685,248 parameters, on 48 GPUs.
# Give it data with data.path=FILE (FASTA or JSONL). A GB200 holds up to three rows at a time and an
# H100 one, so with fewer GPUs raise train.microbatches.
#
# Where this departs from the original:
# - The original trains in BF16 with FP32 gradient sums and Adam state, and its FP8 variant is not
#   MXFP8. For its BF16 run: precision.preset=bf16 precision.grad_dtype=fp32
#   precision.moment_dtype=fp32.
# - The loss is a mean over the whole batch's labels, not a mean of micro-batch means.
# - Rows are shuffled over the whole file, and only the short windows are packed and split.

model:
  name: llama
  vocab_size: 256
  hidden_size: 4096
  intermediate_size: 14336
  num_layers: 32
  num_heads: 32
  num_kv_heads: 8
  rope_theta: 500000
  rope_scaling: {kind: llama3, factor: 1, original_max_positions: 8192}
  norm_eps: 1e-5
  init_std: 0.02
  embedding_init_std: 1.0

data:
  path: null
  eval_fraction: 0.001
  alphabet: dna
  seq_len: 8192
  overlap: 200
  mask_ambiguous: true
  uppercase_labels: false

train:
  steps: 182314
  batch_size: 384
  microbatches: 4

optimizer:
  learning_rate: 3e-5
  warmup_steps: 2500
  decay_steps: 179814
  final_learning_rate: 6e-7
  b1: 0.9
  b2: 0.95
  eps: 1e-8
  weight_decay: 0.1
  no_decay: [embed]
  clip_norm: 1.0

precision:
  preset: mxfp8
  exempt_first_layers: 1
  exempt_last_layers: 1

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
  fsdp: 8

checkpoint:
  every: 5000
eval:
  every: 5000
  batches: 8
log:
  every: 10

# A small Llama learns to spell from the King James New Testament, on two CPU cores.
# Train on your own text or JSONL with data.path=FILE.

model:
  name: llama
  hidden_size: 96
  intermediate_size: 256
  num_layers: 3
  num_heads: 3
  num_kv_heads: 1
  rope_theta: 1000
  init_std: 0.06
  embedding_init_std: 1.0

data:
  path: bundled:kjv_new_testament.txt.gz
  seq_len: 128

train:
  steps: 1500
  batch_size: 8

optimizer:
  learning_rate: 4e-3
  warmup_steps: 50
  decay_steps: 1450
  final_learning_rate: 1e-4

precision:
  preset: mxfp8

checkpoint:
  every: 500
eval:
  every: 500
log:
  every: 50

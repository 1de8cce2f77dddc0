# ESM-2 650M, with BioNeMo's optimizer and schedule. The other sizes extend this file.
# Give it data with data.path=FILE (protein FASTA or JSONL).
#
# Where this departs from the original:
# - Rows are packed, 2M tokens a step. Set data.pack=false to pad instead.
# - A protein longer than a row is split into windows, not cropped at random.
# - Proteins are sampled evenly, not by UniRef50 cluster.
# - GELU is exact, as in the published checkpoints; BioNeMo's is the tanh form.

model:
  name: esm2
  hidden_size: 1280
  intermediate_size: 5120
  num_layers: 33
  num_heads: 20

data:
  path: null
  alphabet: protein
  eval_fraction: 0.005
  seq_len: 1024

train:
  steps: 500000
  batch_size: 2048
  microbatches: 16

optimizer:
  learning_rate: 4e-4
  warmup_steps: 2000
  decay: linear
  decay_steps: 448000
  final_learning_rate: 4e-5
  b2: 0.98
  weight_decay: 0.01
  no_decay: []
  decay_vectors: true

precision:
  preset: mxfp8

checkpoint:
  every: 5000
eval:
  every: 5000
  batches: 4

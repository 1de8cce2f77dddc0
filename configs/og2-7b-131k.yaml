# OpenGenome2's Llama on rows of 131,072 bases, each sharded over 8 of 48 GB200s. A step has as many
# tokens as og2-7b's. Give it data with data.path=FILE, or set benchmark=true.
#
# BioNeMo publishes no run of this length. The schedule is og2-7b's, and RoPE's long waves are slowed,
# by Llama 3.1's rule, in proportion to the length.

extends: og2-7b.yaml

model:
  rope_scaling: {kind: llama3, factor: 16, original_max_positions: 8192}

data:
  seq_len: 131072

train:
  batch_size: 24
  microbatches: 4

mesh:
  data: 6
  fsdp: 1
  context: 8

# OpenGenome2's Llama on rows of 1,048,576 bases, each sharded over 32 of 64 GB200s, which then have
# one query head each. Give it data with data.path=FILE, or set benchmark=true. og2-7b-131k says where
# the settings come from.

extends: og2-7b-131k.yaml

model:
  rope_scaling: {kind: llama3, factor: 128, original_max_positions: 8192}
  # Attention is nearly all of the work at this length, and this keeps its results.
  remat: keep_matmuls

data:
  seq_len: 1048576

train:
  batch_size: 4
  microbatches: 2

mesh:
  data: 2
  context: 32

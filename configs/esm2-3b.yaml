# ESM-2 3B. Give it data with data.path=FILE.

extends: esm2-650m.yaml

model:
  hidden_size: 2560
  intermediate_size: 10240
  num_layers: 36
  num_heads: 40
  remat: full

optimizer:
  warmup_steps: 20000
  decay_steps: 430000

mesh:
  fsdp: 8

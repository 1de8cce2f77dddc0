# ESM-2 8M. Give it data with data.path=FILE.

extends: esm2-650m.yaml

model:
  hidden_size: 320
  intermediate_size: 1280
  num_layers: 6
  num_heads: 20

# ESM-2 35M. Give it data with data.path=FILE.

extends: esm2-650m.yaml

model:
  hidden_size: 480
  intermediate_size: 1920
  num_layers: 12
  num_heads: 20

# ESM-2 150M. Give it data with data.path=FILE.

extends: esm2-650m.yaml

model:
  hidden_size: 640
  intermediate_size: 2560
  num_layers: 30
  num_heads: 20

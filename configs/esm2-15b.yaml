# ESM-2 15B. Give it data with data.path=FILE.

extends: esm2-3b.yaml

model:
  hidden_size: 5120
  intermediate_size: 20480
  num_layers: 48
  num_heads: 40

optimizer:
  learning_rate: 1.6e-4
  final_learning_rate: 1.6e-5
  weight_decay: 0.1

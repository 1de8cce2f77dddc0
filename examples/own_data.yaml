# Run it from the root of the clone, with data.path=FILE.csv.

data:
  name: examples/own_data.py:Table
model:
  name: examples/own_data.py:Mlp
task:
  name: examples/own_data.py:Regression

train:
  steps: 500
  batch_size: 48

optimizer:
  learning_rate: 2e-2
  decay_steps: 500

# A small equivariant potential learns energies and forces, on two CPU cores. Needs the `graph` extra.
# The bundled labels come from ASE's EMT potential, which is simple and not chemically accurate.
# Train on your own extended XYZ with data.path=FILE.

model:
  name: tpconv
  channels: [16, 4, 2]
  num_layers: 2

task:
  energy_weight: 3.0
  force_weight: 1.0

data:
  format: extxyz
  path: bundled:g2_rattled_emt.extxyz.gz
  cutoff: 4.5

train:
  steps: 3000
  batch_size: 16

optimizer:
  learning_rate: 1e-2
  warmup_steps: 100
  decay_steps: 2900
  final_learning_rate: 1e-4
  b2: 0.99
  weight_decay: 0.0

precision:
  preset: bf16

checkpoint:
  every: 1000
eval:
  every: 1000
log:
  every: 100

# ESM-2 3B. Give it data with data.path=FILE.

extends: esm2-650m.yaml

model:
  hidden_size: 2560
  intermediate_size: 10240
  num_layers: 36
  num_heads: 40

optimizer:
  warmup_steps: 20000
  decay_steps: 430000

runtime:
  xla:
    # nemotron-3-ultra says what these are for.
    xla_gpu_enable_latency_hiding_scheduler: true
    xla_gpu_enable_analytical_sol_latency_estimator: false
  environment:
    XLA_CLIENT_MEM_FRACTION: 0.9

mesh:
  fsdp: 8

# A small Nemotron-H learns to spell from the King James New Testament, on two CPU cores.
# For DNA: data.path=bundled:ecoli_536.fa.gz data.alphabet=dna.

extends: deepseek-v3-tiny.yaml

model:
  name: nemotron_h
  hidden_size: 64
  pattern: "MEM*E"
  num_heads: 2
  num_kv_heads: 1
  head_dim: 32
  mamba_heads: 4
  mamba_head_dim: 32
  mamba_groups: 2
  state_size: 16
  chunk_size: 32
  num_experts: 8
  experts_per_token: 2
  routed_scale: 2.5
  expert_size: 64
  latent_size: 32
  shared_expert_size: 128
  mtp_depth: 2
  init_std: 0.08
  embedding_init_std: 1.0

task:
  mtp_weight: 0.3

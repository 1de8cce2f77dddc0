# Nemotron 3 Ultra on 256 GB200s, in four racks: TP 2 x GTP 32 x DP 4, and EP 64 across the TP pairs.
# nemotron3-ultra-gb300 says where this departs from the original. Besides that, the original
# offloads only tensors of over 350M elements. That leaves the experts' outputs on the GPU, where
# they would not fit.

extends: nemotron3-ultra-gb300.yaml
hardware: gb200

model:
  shard_latent: true
  offload_above: 250000000

train:
  microbatches: 2

mesh:
  expert: 32
  tensor: 2

# Nemotron 3 Ultra on 256 GB200s, in four racks: TP 2 x GTP 32 x DP 4, and EP 64 across the TP pairs.
# nemotron3-ultra-gb300 says where this departs from the original.

extends: nemotron3-ultra-gb300.yaml
hardware: gb200

model:
  shard_latent: true

train:
  microbatches: 2

mesh:
  expert: 32
  tensor: 2

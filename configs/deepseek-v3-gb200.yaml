# DeepSeek-V3 on 256 GB200s, in four racks. As in Megatron-Bridge's performance recipe, it is a
# pipeline of 4 devices with 4 stages each, and EP 64.
#
# Where this departs from the original, besides what deepseek-v3-gb300 lists:
# - The original computes only attention's up-projections again. This also computes the experts'
#   first product again.

extends: deepseek-v3-gb300.yaml
hardware: gb200

model:
  remat: keep_dense

train:
  microbatches: 64

mesh:
  data: 1
  pipeline: 4
  expert: 64

pipeline:
  stages_per_device: 4

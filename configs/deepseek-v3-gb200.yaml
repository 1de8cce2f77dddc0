# DeepSeek-V3 on 256 GB200s, in four racks.
#
# Where this departs from the original, besides what deepseek-v3-gb300 lists:
# - The original is a pipeline of 4 stages, and computes only attention's up-projections again. With
#   every layer on every device that does not fit, so whole layers are computed again.

extends: deepseek-v3-gb300.yaml
hardware: gb200

model:
  remat: full

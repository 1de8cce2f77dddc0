# DeepSeek-V3 on 256 GB200s, in four racks.
#
# Where this departs from the original, besides what deepseek-v3-gb300 lists:
# - The original is a pipeline of 4 devices with 4 stages each, and computes only attention's
#   up-projections again. This has no pipeline and computes whole layers again, for a bound that is
#   5% higher. For the original's layout, add
#   mesh.data=1 mesh.pipeline=4 train.microbatches=64 model.remat=keep_dense.

extends: deepseek-v3-gb300.yaml
hardware: gb200

model:
  remat: full

# With no mesh.pipeline, these have no effect.
pipeline:
  stages_per_device: 4
  gather_once: true

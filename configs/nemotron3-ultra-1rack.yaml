# Nemotron 3 Ultra on 64 GPUs of one GB300 rack. For a GB200 rack: hardware=gb200.
#
# The original needs four racks. With no other rack to share the optimizer's state with, this keeps
# Adam's moments in BF16, and computes whole layers again instead of offloading.

extends: nemotron-3-ultra
hardware: gb300

train:
  microbatches: 4

kernels:
  norm: cudnn
  exchange: nccl

mesh:
  data: 1

# Nemotron 3 Ultra on 64 GPUs of one GB300 rack. For a GB200 rack: hardware=gb200.
#
# The original needs four racks. With no other rack to shard the optimizer's state over, this keeps
# Adam's moments in BF16, and computes whole layers again, as a GB200 must. The batch is a
# quarter of the original's: a row a GPU, as there.

extends: nemotron-3-ultra.yaml
hardware: gb300

train:
  batch_size: 64

kernels:
  norm: cudnn
  exchange: nccl
  experts: cudnn

mesh:
  data: 1

# DeepSeek-V3 on 64 GPUs of one GB300 rack. For a GB200 rack: hardware=gb200.
# The original needs four racks; deepseek-v3 says where else this departs from it.

extends: deepseek-v3.yaml
hardware: gb300

train:
  microbatches: 64

kernels:
  norm: cudnn
  exchange: nccl
  experts: cudnn

mesh:
  data: 1

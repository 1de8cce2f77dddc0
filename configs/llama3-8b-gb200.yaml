# Llama 3 8B on 8 GB200s, two rows a GPU at a time. NVIDIA publishes 31,508 tokens a second a GPU for
# this set-up, and 29,789 with precision.preset=mxfp8; benchmark=true measures the same.
#
# Where this departs from the original, besides what llama3-8b lists:
# - XLA chooses what CUDA graphs capture; the original captures the whole step.

extends: llama3-8b-h100.yaml
hardware: gb200

train:
  microbatches: 8

runtime:
  environment:
    # NVLink between the two trays, which needs the second as well.
    NCCL_MNNVL_ENABLE: 1
    NCCL_CUMEM_ENABLE: 1

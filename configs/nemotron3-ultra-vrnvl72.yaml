# Nemotron 3 Ultra on 256 Vera Rubin GPUs, in four racks, with the settings for GB300.
# nemotron3-ultra-gb300 says where this departs from the original.

extends: nemotron3-ultra-gb300.yaml
hardware: vrnvl72

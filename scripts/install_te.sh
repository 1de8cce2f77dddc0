#!/usr/bin/env bash
# Installs what the `te` extra names into the active Python environment. It needs g++, but no GPU,
# driver or CUDA toolkit. pip's own isolated build of the JAX extension would need the toolkit, and
# would build against another JAX than the one installed.
# The extension takes about 8 minutes, and is kept for each version of Python and JAX.
set -euo pipefail

version=2.21.0
python -m pip install --quiet "jax[cuda13]" flax "transformer-engine[core-cu13]==$version" \
  "nvidia-cublas>=13.8.1" "nvidia-cuda-cccl>=13" "nvidia-cuda-nvcc>=13" "nvidia-nccl-cu13>=2.32.3" \
  nvidia-curand nvidia-nvtx pybind11 setuptools wheel
python -m pip install --quiet "nvidia-cudnn-frontend>=1.35.1,<1.36" "nvidia-cutlass-dsl[cu13]>=4.9.1,<4.10"

build=$(python -c 'import sys, jaxlib; print(f"{sys.implementation.cache_tag}-jaxlib-{jaxlib.__version__}")')
wheels="${XDG_CACHE_HOME:-$HOME/.cache}/jaxprec/te-$version-$build"
if ! compgen -G "$wheels/*.whl" >/dev/null; then
  NVTE_BUILD_USE_NVIDIA_WHEELS=1 python -m pip wheel --no-deps --no-build-isolation \
    --no-cache-dir --wheel-dir "$wheels" "transformer-engine-jax==$version"
fi
python -m pip install --quiet --no-deps "$wheels"/*.whl

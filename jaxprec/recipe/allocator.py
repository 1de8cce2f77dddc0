"""Tuning the C library's allocator for training on a CPU."""

import ctypes
import os
import platform

_TRIM_THRESHOLD, _MMAP_MAX, _ARENA_MAX = -1, -4, -8  # From glibc's malloc.h.
_ACCELERATORS = ("/dev/nvidiactl", "/dev/dxg", "/dev/kfd", "/dev/accel0", "/dev/vfio/0")


def keep_freed_memory() -> None:
    """Stop glibc from handing freed memory back to the kernel. Call it before JAX starts.

    XLA:CPU allocates all of a step's temporaries afresh each time. glibc would map and unmap so
    large a block, and every page would fault on every step. It does nothing beside an accelerator,
    or if the user has tuned the allocator.
    """
    on_cpu = os.environ.get("JAX_PLATFORMS") == "cpu" or not any(map(os.path.exists, _ACCELERATORS))
    is_tuned = any(name.startswith("MALLOC_") for name in os.environ)
    if is_tuned or not on_cpu or platform.libc_ver()[0] != "glibc":
        return
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_MMAP_MAX, 0)
    mallopt(_TRIM_THRESHOLD, -1)
    # Any arena but the first maps a large block whatever the settings above.
    mallopt(_ARENA_MAX, 1)

"""Has glibc give freed tensors back to the system. Otherwise sharding on a CPU would save no memory.

FSDP allocates and frees a buffer for each block. glibc maps a large allocation by itself, but after freeing one it
serves that size from its heap, where small objects settle between the buffers and keep them from being reused.
"""

import ctypes
import os
import platform

_M_MMAP_THRESHOLD = -3  # From malloc.h.
_THRESHOLD_BYTES = 1 << 20


def return_freed_buffers() -> None:
    """It lasts for the process, as glibc has no way back. A threshold that the user has set stays."""
    is_set = "MALLOC_MMAP_THRESHOLD_" in os.environ or "mmap_threshold" in os.environ.get("GLIBC_TUNABLES", "")
    if platform.libc_ver()[0] == "glibc" and not is_set:
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, _THRESHOLD_BYTES)

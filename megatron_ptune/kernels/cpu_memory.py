"""What the C library and oneDNN keep from one step to the next."""

import ctypes
import os
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_REUSED_BYTES = 64 << 20
_RETURNED_BYTES = 1 << 17
_SPARE_BYTES = 1 << 30
_CACHED_MATMULS = 64


def reuse_freed_memory() -> None:
    """Has the C library keep freed memory for the next step.

    Memory that is new to a process costs a page fault for every 4 kB, in every step.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        if not mallopt(_M_MMAP_THRESHOLD, _REUSED_BYTES):
            mallopt(_M_MMAP_THRESHOLD, _REUSED_BYTES // 2)  # the most that an older glibc takes
        mallopt(_M_TRIM_THRESHOLD, _SPARE_BYTES)


def return_freed_memory() -> None:
    """Has the C library give freed memory back, as quantising weights needs.

    Their temporaries would otherwise leave holes between the results.
    """
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, _RETURNED_BYTES)


def limit_matmul_caches() -> None:
    """Limits the caches of compiled matmuls. Call it before the first matmul.

    PyTorch and oneDNN each keep the code of 1,024 shapes, at up to 1 MB, and a server meets new
    ones for hours.
    """
    for name in ("LRU_CACHE_CAPACITY", "ONEDNN_PRIMITIVE_CACHE_CAPACITY"):
        os.environ.setdefault(name, str(_CACHED_MATMULS))

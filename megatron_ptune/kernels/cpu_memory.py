"""Keeping the C library from handing a step's memory back to the system after every step."""

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
REUSED_BYTES = 64 << 20
_SPARE_BYTES = 1 << 30


def reuse_freed_memory() -> None:
    """Memory that is new to a process costs a page fault for every 4 kB, in every step."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        if not mallopt(_M_MMAP_THRESHOLD, REUSED_BYTES):
            mallopt(_M_MMAP_THRESHOLD, REUSED_BYTES // 2)  # the most that an older glibc takes
        mallopt(_M_TRIM_THRESHOLD, _SPARE_BYTES)

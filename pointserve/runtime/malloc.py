"""Tunes the C allocator for large, short-lived arrays."""

import ctypes
import platform


def configure_malloc() -> None:
    """Make glibc reuse freed scan-sized blocks, since page faults on new memory cost more than most kernels."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold, arena_max = -1, -3, -8
        for parameter, value in ((trim_threshold, 256 << 20), (mmap_threshold, 32 << 20), (arena_max, 1)):
            ctypes.CDLL(None).mallopt(parameter, value)

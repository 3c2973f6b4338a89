"""Keeping memory between steps, and giving it back between stages."""

import ctypes
import gc
import platform

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from glibc's malloc.h


def keep_freed_memory() -> None:
    """glibc hands large tensors back to the system, and every step would then fault their pages in again."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, 2**30)


def release_memory() -> None:
    """A finished stage and its Trainer refer to each other, so its networks linger until a collection."""
    gc.collect()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)

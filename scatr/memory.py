"""Tuning the C allocator for a process that makes and frees the same large arrays in every step."""

import ctypes
import platform

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # mallopt's parameters


def keep_freed_memory() -> None:
    """glibc hands freed blocks back to the kernel, and faulting them in again is a third of a small step.

    This holds for the whole process and its forked workers, so a library call must not ask for it.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_MMAP_THRESHOLD, 32 << 20)  # the most that it accepts
        mallopt(_TRIM_THRESHOLD, 1 << 30)

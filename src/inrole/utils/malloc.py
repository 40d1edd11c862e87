"""Tuning glibc's allocator, so that CPU runs avoid page faults. With another libc these functions do nothing."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

# The parameters of `mallopt`, from glibc's malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_MMAP_MAX = -4

# Any `mallopt` call turns off glibc's dynamic thresholds. These are the values that they rise to.
_MMAP_THRESHOLD_BYTES = 2**25
_TRIM_THRESHOLD_BYTES = 2**26
_DEFAULT_MMAP_MAX = 2**16
_NEVER_TRIM = -1


def keep_freed_memory() -> None:
    """Make glibc keep freed memory in the process.

    By default it returns every large tensor to the kernel, and the next step faults the pages in again one by one.
    """
    libc = _load_glibc()
    if libc is not None:
        _configure_malloc(libc, mmap_max=0, trim_threshold=_NEVER_TRIM)


def release_freed_memory() -> None:
    """Undo `keep_freed_memory`, and return the free memory to the kernel."""
    libc = _load_glibc()
    if libc is not None:
        _configure_malloc(libc, mmap_max=_DEFAULT_MMAP_MAX, trim_threshold=_TRIM_THRESHOLD_BYTES)
        libc.malloc_trim(0)


@contextmanager
def reuse_freed_memory(enabled: bool = True) -> Iterator[None]:
    """Apply `keep_freed_memory` within the context. If `enabled` is False, the allocator is not touched."""
    if not enabled:
        yield
        return
    keep_freed_memory()
    try:
        yield
    finally:
        release_freed_memory()


def _load_glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def _configure_malloc(libc: ctypes.CDLL, mmap_max: int, trim_threshold: int) -> None:
    libc.mallopt(_M_MMAP_THRESHOLD, _MMAP_THRESHOLD_BYTES)
    libc.mallopt(_M_MMAP_MAX, mmap_max)
    libc.mallopt(_M_TRIM_THRESHOLD, trim_threshold)

"""glibc malloc settings for CPU inference and training.

By default glibc unmaps each large tensor when it is freed. The page faults of the next allocation then cost as much
as the convolution that fills it.
"""

import ctypes
import platform

MALLOC_ENVIRONMENT = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**32), "MALLOC_ARENA_MAX": "1"}
"""For processes that have yet to start. Ray runs user code in threads, whose arenas ignore the trim threshold."""

# mallopt's parameter numbers, from <malloc.h>.
_M_TRIM_THRESHOLD = -1
_M_TOP_PAD = -2
_M_MMAP_MAX = -4


def configure_malloc() -> None:
    """Make glibc retain freed memory in this process. With another C library, do nothing."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, 2**30)
        # Threads allocate from 64 MB heaps, which are unmapped when empty unless the padding is that large.
        mallopt(_M_TOP_PAD, 2**26)

"""Returning freed memory to the system."""

import ctypes
import sys


def release_free_memory() -> None:
    """glibc keeps freed arrays of up to 32 MB, where they can add up to gigabytes."""
    if sys.platform == "linux" and hasattr(library := ctypes.CDLL(None), "malloc_trim"):
        library.malloc_trim(0)

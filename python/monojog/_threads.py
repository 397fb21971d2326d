"""Whose threads attention runs on.

PyTorch's OpenMP threads spin for a while after each operation, and so would ours. Once PyTorch is loaded, attention
runs on its threads, so that only one set wants the cores.
"""

import ctypes
import functools
import os
import sys
from pathlib import Path

Team = tuple[int | None, int]

_FORKED_WITHOUT_EXEC = 0x40


def team(threads: int | None = None) -> Team:
    """The number of threads, and the address of the OpenMP entry point to run them through, or 0 for our own."""
    if threads is None and (torch := sys.modules.get("torch")) is not None:
        return torch.get_num_threads(), _openmp()
    return threads, 0


@functools.cache
def _openmp() -> int:
    if sys.platform != "linux":
        return 0
    try:
        # In a forked child, OpenMP waits for ever for threads that only the parent had.
        flags = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6])
        if flags & _FORKED_WITHOUT_EXEC:
            return 0
        library = ctypes.CDLL(str(Path(sys.modules["torch"].__path__[0], "lib", "libtorch_cpu.so")))
        return ctypes.cast(library.GOMP_parallel, ctypes.c_void_p).value or 0
    except (OSError, AttributeError):
        return 0


if sys.platform == "linux":
    os.register_at_fork(after_in_child=_openmp.cache_clear)

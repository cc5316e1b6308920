"""Memory that ends or begins at a page that is inaccessible."""

import ctypes
import mmap

import numpy as np

NO_ACCESS = 0
mprotect = ctypes.CDLL(None).mprotect
mprotect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def allocate_guarded_block(size, side):
    """Return bytes that read as NaN, whose `side` is against a page that is inaccessible."""
    page = mmap.PAGESIZE
    usable_size = -(-size // page) * page
    mapping = np.frombuffer(mmap.mmap(-1, usable_size + 2 * page), np.uint8)
    for guard in (0, page + usable_size):
        assert mprotect(mapping.ctypes.data + guard, page, NO_ACCESS) == 0
    mapping[page : page + usable_size] = 0xFF
    return mapping[page + (usable_size - size if side == "end" else 0) :][:size]

"""Keeps the daemon's resident memory close to what it uses."""

import ctypes
import gc

_PR_SET_THP_DISABLE = 41


def avoid_huge_pages() -> None:
    """Or the kernel rounds threads' stacks up to 2 MB, and refills what `give_back` has freed."""
    ctypes.CDLL(None).prctl(_PR_SET_THP_DISABLE, *map(ctypes.c_ulong, (1, 0, 0, 0)))


def give_back() -> None:
    """A load needs many times what it leaves, and glibc would keep the rest."""
    gc.collect()
    getattr(ctypes.CDLL(None), "malloc_trim", int)(0)

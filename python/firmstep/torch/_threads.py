"""Runs large steps on torch's own threads, which would otherwise spin beside ours."""

import ctypes
import os
from typing import Any

import torch

from .._base.threads import Threads, thread_pool
from ..lowlevel import ffi, lib
from ._internals import EXTENSION_PATH


def _find_openmp() -> list[Any]:
    """A look-up in torch's extension also searches the libraries that it depends on."""
    if not torch.backends.openmp.is_available():  # type: ignore[no-untyped-call]
        return []
    library = ctypes.CDLL(EXTENSION_PATH)
    try:
        functions = library.GOMP_parallel, library.omp_get_thread_num
    except AttributeError:
        return []
    return [ffi.cast("void *", ctypes.cast(f, ctypes.c_void_p).value) for f in functions]


_openmp = _find_openmp()
os.register_at_fork(after_in_child=_openmp.clear)  # GNU's runtime would hang there


def torch_threads() -> tuple[int, bool]:
    """How many threads torch uses now, and whether they can be borrowed."""
    return torch.get_num_threads(), bool(_openmp)


def threads_for(count: int, borrow: bool) -> Threads:
    if not borrow:
        return thread_pool(count)
    openmp = ffi.new("fstep_openmp *", (*_openmp, count))
    return Threads(count, ffi.addressof(lib, "fstep_openmp_for"), openmp)

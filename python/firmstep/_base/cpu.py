"""What this machine's processor offers."""

import os

from ..lowlevel import lib

BACKENDS = {
    name: backend
    for name in ("avx512", "avx2", "neon", "scalar")
    if lib.fstep_backend_usable(backend := getattr(lib, f"FSTEP_{name.upper()}"))
}


def backends() -> list[str]:
    """The vector backends that this CPU can run, the fastest first. All give the same bits."""
    return list(BACKENDS)


def usable_cpus() -> int:
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else None
    return cpus or os.cpu_count() or 1

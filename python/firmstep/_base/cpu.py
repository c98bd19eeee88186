"""What this machine's processor offers."""

import math
import os

from ..lowlevel import lib
from .cgroup import cpu_quota

BACKENDS = {
    name: backend
    for name in ("avx512", "avx2", "neon", "scalar")
    if lib.fstep_backend_usable(backend := getattr(lib, f"FSTEP_{name.upper()}"))
}


def backends() -> list[str]:
    """The vector backends that this CPU can run, the fastest first. All give the same bits."""
    return list(BACKENDS)


def usable_cpus() -> int:
    """At most a container's quota. More threads would use it up early, and then all be paused."""
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return math.ceil(min(cpus or 1, cpu_quota()))

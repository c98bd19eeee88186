"""The CPU quota that Linux's control groups, and so containers, put on this process."""

import contextlib
import functools
import math
import re
from collections.abc import Iterator
from pathlib import Path

#: The files that hold a group's quota and period, for each version's file system.
_FILES = {"cgroup2": ["cpu.max"], "cgroup": ["cpu.cfs_quota_us", "cpu.cfs_period_us"]}


@functools.cache  # reading it takes longer than making a small optimizer
def cpu_quota() -> float:
    """In CPUs: the least of the group's own and those above it. Infinity if there is none."""
    quota = math.inf
    with contextlib.suppress(OSError, ValueError):  # not Linux, or no /proc
        for folder, names in _groups():
            with contextlib.suppress(OSError, ValueError):  # no such file, or "max"
                text = " ".join((folder / name).read_text() for name in names)
                allowed, period = map(int, text.split())
                if allowed > 0:
                    quota = min(quota, allowed / period)
    return quota


def _groups() -> Iterator[tuple[Path, list[str]]]:
    """The folder of each visible group that this process is in, and the names of its files."""
    own = {}
    for line in _lines("cgroup"):
        _, controllers, path = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            own["cgroup" if controllers else "cgroup2"] = Path(path)
    for line in _lines("mountinfo"):
        mount, _, file_system = line.partition(" - ")
        if (kind := file_system.partition(" ")[0]) in own:
            # A container may have only its own part of the tree mounted.
            root, place = (Path(_unescaped(field)) for field in mount.split()[3:5])
            for group in (own[kind], *own[kind].parents):
                if group.is_relative_to(root):
                    yield place / group.relative_to(root), _FILES[kind]


def _lines(name: str) -> list[str]:
    with open(f"/proc/self/{name}", errors="surrogateescape") as file:
        return file.read().splitlines()


def _unescaped(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field)

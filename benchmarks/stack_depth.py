"""Bounds the stack of each function, from the call graphs of GCC's -fcallgraph-info=su."""

import linecache
import re
from collections import defaultdict
from collections.abc import Iterable
from functools import cache
from pathlib import Path

LIBRARY_BYTES = 32
"""Allowed for a call into libgcc or newlib, whose graphs we lack. Those we use take up to 24."""

# What each call through a pointer may reach, by the text of its line. The user's own callbacks
# count as nothing, and so does the path for threads, which only fstep_set_parallel_for links.
_POINTERS = {
    r"->check\(": r"(adam|sgd)\.c:check",
    r"->moment_count\(": r"(adam|sgd)\.c:moment_count",
    r"->gradient_limit\(": r"(adam|sgd)\.c:gradient_limit",
    r"->derive\(": r"(adam|sgd)\.c:derive\w*",
    r"->update\[": r"fstep_(adamw?|sgd)_scalar",
    r"->decode\[": r"fstep_decode_\w+_scalar",
    r"->encode\[": r"fstep_encode_\w+_scalar",
    r"add_squares\[": r"fstep_add_squares_scalar",
    r"\bpass\(": r"fstep_(measure|update)",
    r"->update_run\(": r"fstep_update_(in_place|encoded)",
    r"->walk\(": r"(save|records)\.c:walk_(optimizer|list)",
    r"\bwalk\(origin": r"load\.c:walk_file",
    r"[>.](read|write|erase|sync|run_in_parallel)\(|\bparallel_for\(": None,
}

_NODE = re.compile(r'node: \{ title: "([^"]+)" label: "[^"]*\\n(\d+) bytes \(([\w,]+)\)')
_EDGE = re.compile(r'edge: \{ sourcename: "([^"]+)" targetname: "([^"]+)"(?: label: "([^"]+)")?')


def _reachable(caller: str, place: str, functions: Iterable[str]) -> list[str]:
    file, number, _ = place.rsplit(":", 2)
    line = linecache.getline(file, int(number))
    patterns = [target for text, target in _POINTERS.items() if re.search(text, line)]
    found = [f for p in patterns if p for f in functions if re.search(rf"(^|/){p}$", f)]
    if not patterns or (any(patterns) and not found):
        raise LookupError(f"say in _POINTERS what {caller} may call at {place}: {line.strip()}")
    return found


def deepest_stacks(graphs: Iterable[Path]) -> dict[str, int]:
    """Bytes by function. Recursion, or a frame of varying size, is an error."""
    text = "".join(graph.read_text() for graph in graphs)
    frames = {}
    for name, size, kind in _NODE.findall(text):
        if kind != "static":
            raise ValueError(f"{name} has a {kind} frame")
        frames[name] = int(size)
    callees = defaultdict(set)
    for caller, callee, place in _EDGE.findall(text):
        indirect = callee == "__indirect_call"
        callees[caller].update(_reachable(caller, place, frames) if indirect else [callee])

    @cache
    def deepest(name: str) -> int:
        if name not in frames and re.match(r"__|mem(cpy|move|set|cmp)$", name):
            return LIBRARY_BYTES
        return frames[name] + max(map(deepest, callees[name]), default=0)

    return {name: deepest(name) for name in frames}

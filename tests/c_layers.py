"""Checks that the C runtime's includes and calls run down its layers, and never in a circle."""

import graphlib
import re
import subprocess
import sys
import tempfile
from pathlib import Path

RUNTIME = Path(__file__).resolve().parents[1] / "runtime"
LAYERS = ["include", "base", "lanes", "optimizer", "checkpoint", "engine", "host"]

# The rest of checkpoint/ serves tools that have no optimizer.
SAVE_AND_LOAD = {"save.c", "loader.c", "contents.c"}


def layer(file):
    return next(part for part in file.parts if part != "src")


def includes(runtime):
    """The files that each file includes. One that is not beside it is a public header."""
    graph = {}
    for file in runtime.rglob("*"):
        if file.suffix in (".c", ".h", ".inc"):
            names = re.findall(r'^#include "(.+)"', file.read_text(), re.MULTILINE)
            beside = ((file.parent / name).resolve() for name in names)
            graph[file.relative_to(runtime)] = {
                path.relative_to(runtime) if path.exists() else Path("include", path.name)
                for path in beside
            }
    return graph


def calls(runtime):
    """The files whose symbols each file's object needs."""
    owners, needs = {}, {}
    with tempfile.TemporaryDirectory() as folder:
        built = Path(folder, "built.o")
        for source in runtime.rglob("*.c"):
            subprocess.run(["cc", f"-I{runtime}/include", "-c", source, "-o", built], check=True)
            table = subprocess.check_output(["nm", "-gP", built], text=True)
            symbols = [line.split()[:2] for line in table.splitlines()]
            file = source.relative_to(runtime)
            needs[file] = [name for name, kind in symbols if kind == "U"]
            owners |= {name: file for name, kind in symbols if kind != "U"}
    return {file: {owners[n] for n in names if n in owners} for file, names in needs.items()}


def is_allowed(user, used):
    if (layer(user), layer(used)) == ("checkpoint", "optimizer"):
        return user.name in SAVE_AND_LOAD
    return LAYERS.index(layer(used)) <= LAYERS.index(layer(user))


def breaches(runtime):
    for verb, graph in (("includes", includes(runtime)), ("calls", calls(runtime))):
        for user in sorted(graph):
            yield from (
                f"{user} {verb} {used}" for used in graph[user] if not is_allowed(user, used)
            )
        try:
            graphlib.TopologicalSorter(graph).prepare()
        except graphlib.CycleError as circle:
            yield "a circle: " + f" {verb} ".join(map(str, reversed(circle.args[1])))


if __name__ == "__main__":
    sys.exit("\n".join(breaches(RUNTIME)) or None)

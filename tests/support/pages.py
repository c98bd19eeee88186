"""Finds and runs the samples in a page of the manual."""

import re
import shlex
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]

# The commands of this interpreter, whether or not its environment is active.
_SHELL = f"""set -e
python() {{ {shlex.quote(sys.executable)} "$@"; }}
firmstep() {{ python -m firmstep "$@"; }}
"""
_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```\n(?:\n```text\n(.*?)^```\n)?", re.MULTILINE | re.DOTALL)


class Block(NamedTuple):
    language: str
    text: str
    output: str
    """From a `text` block right after it, if there is one."""

    @property
    def runnable(self):
        """Other commands install or take minutes, so test_docs.py checks what they name instead."""
        is_quick = self.text.startswith(("firmstep", "python", "cc"))
        return self.language == "python" or (self.language == "sh" and is_quick)


def blocks(page):
    return [Block(*parts) for parts in _BLOCK.findall(page.read_text())]


def prose(page):
    return _BLOCK.sub("", page.read_text())


def sample(name, phrase):
    """The one block of docs/NAME that has the phrase. Give both as plain strings, because
    test_docs.py searches the tests for these calls."""
    (text,) = (block.text for block in blocks(ROOT / "docs" / name) if phrase in block.text)
    return text


def run_samples(page, folder):
    """In order, and the Python ones in one namespace."""
    runnable = [block for block in blocks(page) if block.runnable]
    assert runnable
    script = "\nprint(end='\\0', flush=True)\n".join(map(_as_python, runnable))
    (folder / "page.py").write_text(script)
    run = subprocess.run([sys.executable, "page.py"], cwd=folder, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    for printed, block in zip(run.stdout.split("\0"), runnable, strict=True):
        assert block.output in ("", printed), f"it prints:\n{printed}"


def _as_python(block):
    if block.language == "python":
        return block.text
    return f"__import__('subprocess').run({_SHELL + block.text!r}, shell=True, check=True)"

"""Runs the samples of a page of the manual."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]

# The commands of this interpreter, whether or not its environment is active.
_SHELL = f"""set -e
python() {{ {shlex.quote(sys.executable)} "$@"; }}
firmstep() {{ python -m firmstep "$@"; }}
"""


def blocks(page):
    """Each block's language and text, and the output shown in a `text` block right after it."""
    block = r"^```(\w*)\n(.*?)^```\n(?:\n```text\n(.*?)^```\n)?"
    return re.findall(block, page.read_text(), re.MULTILINE | re.DOTALL)


def samples(page, language="python"):
    return [text for kind, text, _ in blocks(page) if kind == language]


def runnable(language, text):
    """Other commands install or take minutes, so test_docs.py checks what they name instead."""
    return language == "python" or (
        language == "sh" and text.startswith(("firmstep", "python", "cc"))
    )


def run_samples(page, folder):
    """In order, and the Python ones in one namespace."""
    script, shown = [], []
    for language, text, output in blocks(page):
        if runnable(language, text):
            shell = f"__import__('subprocess').run({_SHELL + text!r}, shell=True, check=True)"
            script.append(text if language == "python" else shell)
            shown.append(output)
    assert script
    (folder / "page.py").write_text("\nprint(end='\\0', flush=True)\n".join(script))
    run = subprocess.run([sys.executable, "page.py"], cwd=folder, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    for printed, output in zip(run.stdout.split("\0"), shown, strict=True):
        assert output in ("", printed), f"it prints:\n{printed}"

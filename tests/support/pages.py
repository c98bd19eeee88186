"""Runs the Python samples of a page of the manual."""

import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def samples(page, language="python"):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def run_samples(page, folder):
    """In order, in one namespace."""
    assert samples(page)
    (folder / "page.py").write_text("\n".join(samples(page)))
    run = subprocess.run([sys.executable, "page.py"], cwd=folder, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr

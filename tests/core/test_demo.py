import re
import subprocess
import sys
from pathlib import Path

import firmstep

DEMO = Path(__file__).parents[2] / "examples/digits.py"


def test_the_demo_learns_digits_inside_its_budget():
    output = subprocess.check_output([sys.executable, DEMO], text=True)
    assert float(re.search(r"held-out accuracy: ([\d.]+)%", output)[1]) >= 95
    assert "of 48 KiB budget" in output
    assert f"backend: {firmstep.backends()[0]}" in output

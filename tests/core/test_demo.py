import os
import re
import subprocess
import sys
from pathlib import Path

import firmstep

ROOT = Path(__file__).parents[2]


def test_the_demo_learns_digits_inside_its_budget_without_torch(tmp_path):
    (tmp_path / "torch.py").write_text("raise ImportError('torch is not installed')")
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    places = f"BIN={Path(sys.executable).parent}", f"DEMO={tmp_path}"
    run = subprocess.run(
        ["make", "--assume-old=.venv/core", "demo", *places],
        cwd=ROOT,
        env=os.environ | {"PYTHONPATH": path},
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stderr
    assert int(re.search(r"\((\d+) of 360\)", run.stdout)[1]) >= 0.97 * 360
    assert int(re.search(r"total +([\d,]+) B", run.stderr)[1].replace(",", "")) <= 128 * 1024
    assert "--budget 128KiB" in run.stdout and "100%" in run.stderr


def test_the_optimizer_alone_learns_digits_inside_its_budget():
    output = subprocess.check_output([sys.executable, ROOT / "examples/digits.py"], text=True)
    assert float(re.search(r"held-out accuracy: ([\d.]+)%", output)[1]) >= 95
    assert "of 48 KiB budget" in output
    assert f"backend: {firmstep.backends()[0]}" in output

"""The example trains on real images in a small process without torch, and torch then agrees."""

import re
import runpy
import sys

from support.native import ROOT, run

EXAMPLE = ROOT / "examples/mnist"
# getrusage would count the memory of this process, from which the child is forked.
TRAIN = f"""
import runpy, sys
sys.modules["torch"] = None
runpy.run_path({str(EXAMPLE / "train.py")!r}, run_name="__main__")
print(open("/proc/self/status").read())
"""


def last_accuracy(output):
    return float(re.findall(r"test accuracy ([\d.]+)%", output)[-1])


def test_from_torch_to_a_small_process_and_back(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(EXAMPLE)
    runpy.run_module("compile_net", run_name="__main__")
    output = run(sys.executable, "-c", TRAIN)
    runpy.run_module("back_to_torch", run_name="__main__")
    assert last_accuracy(capsys.readouterr().out) == last_accuracy(output) >= 95
    assert "total" in output and "epoch 1" in output
    peak = int(re.search(r"VmHWM:\s*(\d+) kB", output)[1])
    print(output.split("Name:")[0], f"peak {peak / 1024:.1f} MiB")
    assert peak < 64 << 10

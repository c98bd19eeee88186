"""DDP, ZeroRedundancyOptimizer and FSDP2 in two processes on loopback. ranks.py has the checks."""

import json
import os
import subprocess
import sys

import pytest

from torch_adapter import ranks


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(sys.path),
        "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
        "OMP_NUM_THREADS": "1",
    }
    commands = [[sys.executable, ranks.__file__, str(r), folder] for r in range(ranks.RANKS)]
    processes = [subprocess.Popen(command, env=environment) for command in commands]
    try:
        for process in processes:
            process.wait(timeout=300)
    finally:
        for process in processes:
            process.kill()
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(ranks.RANKS)]


@pytest.mark.parametrize("name", ranks.SCENARIOS)
def test_scenario(outcomes, name):
    for outcome in outcomes:
        assert outcome[name] == "passed", outcome[name]

"""The sdist, the wheel built from it, and an install from Git each work outside the checkout."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
ENVIRONMENT = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
TRAIN = """
import numpy, firmstep
w = numpy.ones(3, "f")
firmstep.SGD([w], lr=0.25, budget="4KiB").step([numpy.ones(3, "f")])
print(firmstep.__file__, w[0])
"""


def python(*arguments, cwd, **environment):
    command = [sys.executable, *arguments]
    return subprocess.check_output(command, cwd=cwd, env=ENVIRONMENT | environment, text=True)


@pytest.fixture(scope="module")
def dist(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    python("-m", "build", "--no-isolation", "--outdir", folder, ROOT, cwd=folder)
    return folder


@pytest.mark.parametrize("source", ["*.whl", "*.tar.gz", "git"])
def test_an_installed_copy_trains(source, dist, tmp_path):
    requirement = f"git+{ROOT.as_uri()}" if source == "git" else next(dist.glob(source))
    site = tmp_path / "site"
    options = "--quiet", "--no-deps", "--no-build-isolation", "--target", site
    python("-m", "pip", "install", *options, requirement, cwd=tmp_path)
    path, weight = python("-c", TRAIN, cwd=tmp_path, PYTHONPATH=str(site)).split()
    assert (Path(path).parent, weight) == (site / "firmstep", "0.75")
    assert (site / "firmstep/py.typed").exists()
    assert "usage: firmstep" in python(
        site / "bin/firmstep", "-h", cwd=tmp_path, PYTHONPATH=str(site)
    )

"""The sdist, the wheel built from it, and an install from Git each work outside the checkout."""

import fnmatch
import os
import shutil
import subprocess
import sys
import zipfile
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


@pytest.mark.parametrize("free_threaded", [False, True])
def test_only_a_python_with_a_stable_abi_gets_an_abi3_wheel(tmp_path, free_threaded):
    """A stand-in for such a Python, since a machine seldom has both kinds."""
    code = f"""
import sys, sysconfig
sysconfig.get_config_vars()["Py_GIL_DISABLED"] = {int(free_threaded)}
import cffi, hatchling.build
def compile(self, tmpdir):
    open(built := f"{{tmpdir}}/_ffi{{sysconfig.get_config_var('EXT_SUFFIX')}}", "w").close()
    return built
cffi.FFI.compile = compile
print(hatchling.build.build_wheel("dist"))
"""
    for name in ("pyproject.toml", "cffi_build.py", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, tmp_path)
    for name in ("python", "runtime"):
        shutil.copytree(ROOT / name, tmp_path / name, ignore=shutil.ignore_patterns("*.so"))
    wheel = python("-c", code, cwd=tmp_path).split()[-1]
    (extension,) = fnmatch.filter(zipfile.ZipFile(tmp_path / "dist" / wheel).namelist(), "*.so")
    assert ("-abi3-" in wheel) == (".abi3." in extension) == (not free_threaded)
    assert not wheel.endswith("-any.whl")

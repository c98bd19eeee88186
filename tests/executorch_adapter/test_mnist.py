"""The examples train a conv net with max pooling as well as eager PyTorch does; the C++ adapter."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from firmstep.executorch import Module
from support.pages import sample

HERE = Path(__file__).parent
EXAMPLES = HERE.parents[1] / "examples/executorch"


def output_of(*command, folder):
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def final_accuracy(output):
    return float(re.findall(r"test accuracy ([\d.]+)%", output)[-1])


def run_example(name, folder):
    """In this process, which has already spent seconds importing ExecuTorch."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The exported model and its data, and the C++ programs, which compile meanwhile."""
    folder = tmp_path_factory.mktemp("mnist")
    make = "make", f"PYTHON={sys.executable}", f"BUILD={folder}", f"VPATH={HERE}"
    programs = folder / "train_mnist", folder / "adapter_test", folder / "page_sample"
    (folder / "sample.inc").write_text(sample("executorch.md", "optimizer.init("))
    with subprocess.Popen([*make, f"CXXFLAGS=-I{folder}", *programs], cwd=EXAMPLES) as build:
        run_example("export_mnist.py", folder)
    assert build.returncode == 0
    return folder


@pytest.fixture(scope="module")
def eager_accuracy(folder):
    model = runpy.run_path(str(EXAMPLES / "export_mnist.py"))["Net"]()
    Module(folder / "mnist.pte").copy_to(model)
    train, test = (
        [torch.from_numpy(array) for array in np.load(folder / name).values()]
        for name in ("train.npz", "test.npz")
    )
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    for _ in range(3):
        for batch in zip(*(tensor.split(25) for tensor in train), strict=True):
            optimizer.zero_grad()
            model(*batch)[0].backward()
            optimizer.step()
    accuracy = 100 * (model(*test)[1].argmax(1) == test[1]).double().mean().item()
    assert accuracy > 88
    return accuracy


def test_from_python(folder, eager_accuracy, capsys):
    run_example("train_mnist.py", folder)
    accuracy = final_accuracy(capsys.readouterr().out)
    print(f"Python {accuracy:.1f}%, eager {eager_accuracy:.1f}%")
    assert accuracy == pytest.approx(eager_accuracy, abs=1)


def test_from_cpp(folder, eager_accuracy):
    accuracy = final_accuracy(output_of(folder / "train_mnist", folder=folder))
    print(f"C++ {accuracy:.1f}%, eager {eager_accuracy:.1f}%")
    assert accuracy == pytest.approx(eager_accuracy, abs=1)
    libraries = re.findall(r"(\S+) =>", output_of("ldd", folder / "train_mnist", folder=folder))
    assert libraries and not [name for name in libraries if name.startswith(("libpy", "libtorch"))]


@pytest.mark.parametrize("program", ["adapter_test", "page_sample"])
def test_the_cpp_adapter(folder, program):
    assert output_of(folder / program, folder=folder) == ""

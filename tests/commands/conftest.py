import json
import shutil
from pathlib import Path

import pytest

from commands.models import sensor_log, write_csv, write_linear
from firmstep.cli import main


@pytest.fixture(scope="session")
def files(tmp_path_factory):
    """An untrained model of a sensor log, compiled and not, and a trained one."""
    folder = tmp_path_factory.mktemp("commands")
    write_linear(folder / "net.onnx", [3], 3)
    write_csv(folder / "log.csv", sensor_log())
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        assert not main(["compile", "net.onnx", "--loss", "cross_entropy", "--batch-size", "8"])
        line = "train net.fprog log.csv --label activity --epochs 5 --lr 0.05 --output out.fprog"
        assert not main(line.split())
    return folder


@pytest.fixture(autouse=True)
def in_a_copy(files, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(files, tmp_path / "copy"))


@pytest.fixture
def run(capsys):
    """Gives a command's result, as JSON has it."""

    def run(line, *words):
        capsys.readouterr()
        status = main([*line.split(), *words, "--json"])
        printed = capsys.readouterr()
        assert status == 0, printed.err
        return json.loads(printed.out)

    return run


@pytest.fixture
def refusal(capsys):
    """Gives the message of a command that must fail, and change no file."""

    def refusal(line):
        before = {path: path.read_bytes() for path in Path().iterdir()}
        assert main(line.split()) == 1
        assert before == {path: path.read_bytes() for path in Path().iterdir()}
        return capsys.readouterr().err.splitlines()[-1]

    return refusal

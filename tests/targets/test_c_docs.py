import re
import sys
from pathlib import Path

import pytest
from cross import CORE, CORTEX_M4F, HOST, ON_BOARD, ROOT, SMALL, call
from firmware import API, functions_in

from support.pages import sample


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """With the page's C folder, `motion`, and its first program."""
    folder = tmp_path_factory.mktemp("firmware")
    call(sys.executable, "-c", sample("firmware.md", "save_c_folder("), cwd=folder)
    (folder / "main.c").write_text(sample("firmware.md", "fstep_train("))
    return folder


def model_in(folder):
    return f"-I{folder}/motion/include", *(folder / "motion/src").rglob("*.c")


def test_the_manuals_first_program_trains_on_a_cortex_m4f(folder):
    sources = folder / "main.c", *model_in(folder)
    assert CORTEX_M4F.run(CORTEX_M4F.link(folder / "main", *SMALL, *ON_BOARD, *sources)) == ""


def test_the_manuals_cmake_lines_build_that_program(folder):
    (folder / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.21)\nproject(user C)\n"
        "add_executable(my_firmware main.c)\n" + sample("firmware.md", "add_subdirectory(")
    )
    call("cmake", "-S", folder, "-B", folder / "build")
    call("cmake", "--build", folder / "build")
    assert call(folder / "build/my_firmware") == ""


def test_the_flash_sample_saves_a_checkpoint_that_loads(folder):
    (folder / "sample.inc").write_text(sample("firmware.md", "fstep_medium flash"))
    sources = Path(__file__).with_name("flash_sample.c"), *model_in(folder)
    assert HOST.run(HOST.link(folder / "flash", f"-I{folder}", *sources)) == ""


def test_the_manuals_optimizer_alone_runs_on_a_cortex_m4f(tmp_path):
    (tmp_path / "main.c").write_text(sample("firmware.md", "fstep_step("))
    built = CORTEX_M4F.link(tmp_path / "main", *SMALL, *ON_BOARD, tmp_path / "main.c", *CORE)
    assert CORTEX_M4F.run(built) == ""


def test_the_reference_has_every_function_and_no_other():
    core, _ = (ROOT / "docs/c-api.md").read_text().split("## On a POSIX host")
    assert set(re.findall(r"`(fstep_\w+)\(", core)) == {*API, *functions_in("firmstep_engine.h")}

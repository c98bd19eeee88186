import re
import sys
from pathlib import Path

from cross import CORE, CORTEX_M4F, HOST, ON_BOARD, ROOT, SMALL, call
from firmware import API, functions_in

from support.pages import samples


def test_the_manuals_first_program_trains_on_a_cortex_m4f(tmp_path):
    call(sys.executable, "-c", samples(ROOT / "docs/firmware.md")[0], cwd=tmp_path)
    program, _ = samples(ROOT / "docs/firmware.md", "c")
    (tmp_path / "main.c").write_text(program)
    sources = tmp_path / "main.c", *(tmp_path / "motion/src").rglob("*.c")
    built = CORTEX_M4F.link(
        tmp_path / "main", f"-I{tmp_path}/motion/include", *SMALL, *ON_BOARD, *sources
    )
    assert CORTEX_M4F.run(built) == ""


def test_the_manuals_optimizer_alone_runs_on_a_cortex_m4f(tmp_path):
    _, program = samples(ROOT / "docs/firmware.md", "c")
    (tmp_path / "main.c").write_text(program)
    built = CORTEX_M4F.link(tmp_path / "main", *SMALL, *ON_BOARD, tmp_path / "main.c", *CORE)
    assert CORTEX_M4F.run(built) == ""


def test_the_flash_sample_saves_a_checkpoint_that_loads(tmp_path):
    (sample,) = samples(ROOT / "docs/checkpoints.md", "c")
    (tmp_path / "sample.inc").write_text(sample)
    source = Path(__file__).with_name("flash_sample.c")
    assert HOST.run(HOST.link(tmp_path / "main", f"-I{tmp_path}", source, *CORE)) == ""


def test_the_reference_has_every_function_and_no_other():
    core, _ = (ROOT / "docs/c-api.md").read_text().split("## On a POSIX host")
    assert set(re.findall(r"`(fstep_\w+)\(", core)) == {*API, *functions_in("firmstep_engine.h")}

import re

from cross import CORE, CORTEX_M4F, ON_BOARD, ROOT, SMALL
from firmware import API


def test_the_manuals_first_program_runs_on_a_cortex_m4f(tmp_path):
    page = (ROOT / "docs/firmware.md").read_text()
    (program,) = re.findall(r"^```c\n(.*?)^```", page, re.MULTILINE | re.DOTALL)
    (tmp_path / "main.c").write_text(program)
    built = CORTEX_M4F.link(tmp_path / "main", *SMALL, *ON_BOARD, tmp_path / "main.c", *CORE)
    assert CORTEX_M4F.run(built) == ""


def test_the_reference_has_every_function_and_no_other():
    core, _ = (ROOT / "docs/c-api.md").read_text().split("## On a POSIX host")
    assert set(re.findall(r"`(fstep_\w+)\(", core)) == set(API)

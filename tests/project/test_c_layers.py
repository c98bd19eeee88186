"""The check of the C layers, which `make lint` runs, finds each kind of breach."""

from c_layers import breaches


def test_what_runs_up_or_in_a_circle_is_named(tmp_path):
    files = {
        "src/optimizer/step.h": "",
        "src/base/up.c": '#include "../optimizer/step.h"\nint a(void); int f(void) { return a(); }',
        "src/optimizer/a.c": "int b(void); int a(void) { return b(); }",
        "src/optimizer/b.c": "int a(void); int b(void) { return a(); }",
        "src/checkpoint/format.h": '#include "../optimizer/step.h"',
        "src/checkpoint/save.c": "int a(void); int save(void) { return a(); }",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    *upward, circle = breaches(tmp_path)
    assert upward == [
        "src/base/up.c includes src/optimizer/step.h",
        "src/checkpoint/format.h includes src/optimizer/step.h",
        "src/base/up.c calls src/optimizer/a.c",
    ]
    assert "src/optimizer/a.c calls src/optimizer/b.c" in circle

"""`firmstep plan --c-header` and FSTEP_ARENA_BOUND, against the library built for each target."""

import numpy as np
import pytest
from cross import BOARD, CORE, CORTEX_M4F, HOST, INCLUDE, ON_BOARD, ROOT, SMALL, call
from safetensors.numpy import save_file

from firmstep import Status
from firmstep.cli import main

SHAPES = {"s": (), "none": (0, 3), "größe": (33,), "conv.weight": (3, 2, 5, 5), "deep": (2,) * 8}
SHAPES |= {"twin.0": (7, 9), "twin.1": (9, 7)}
BOARDS = {CORTEX_M4F: ON_BOARD, HOST: [f"-I{BOARD}", BOARD / "host.c"]}


@pytest.fixture(scope="module")
def cores(tmp_path_factory):
    return {t: t.compile(CORE, tmp_path_factory.mktemp("core") / "o", *SMALL) for t in BOARDS}


@pytest.fixture
def write_header(tmp_path, capsys):
    def write(*options):
        save_file({n: np.ones(s, np.float32) for n, s in SHAPES.items()}, tmp_path / "model")
        arguments = tmp_path / "model", "--c-header", "--groups", len(SHAPES), *options
        assert main(["plan", *map(str, arguments)]) == 0
        (tmp_path / "firmstep_plan.h").write_text(capsys.readouterr().out)
        return tmp_path / "firmstep_plan.h"

    return write


def model_header(moments, dtype):
    tensors, used = [], 0
    for name, shape in SHAPES.items():
        sizes = f"(const size_t[]){{{', '.join(map(str, shape or [0]))}}}"
        tensors.append(f'{{"{name}", weights + {used}, FSTEP_FLOAT32, {len(shape)}, {sizes}, 0}}')
        used += int(np.prod(shape))
    return f"""
        #define ALGORITHM fstep_{"adamw" if moments > 1 else "sgd"}
        #define STATE fstep_{dtype}_state
        #define DTYPE FSTEP_{dtype.upper()}
        #define MOMENTS {moments}
        #define WEIGHTS {used}
        #define LONGEST_NAME {max(map(len, SHAPES))}
        static float weights[WEIGHTS];
        static const fstep_tensor tensors[] = {{{", ".join(tensors)}}};
    """


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int8"])
@pytest.mark.parametrize(
    ("moments", "options"),
    list(enumerate(["--algorithm sgd", "--algorithm sgd --momentum 0.9", "", "--amsgrad"])),
)
def test_one_header_is_exact_on_32_and_64_bits(
    cores, write_header, tmp_path, moments, options, dtype
):
    write_header("--state-dtype", dtype, *options.split())
    (tmp_path / "model.h").write_text(model_header(moments, dtype))
    sizes = {}
    for target, board in BOARDS.items():
        inputs = f"-I{tmp_path}", ROOT / "tests/targets/planned_arena.c", *board, *cores[target]
        output = target.run(target.link(tmp_path / "program", *inputs))
        _, one_less, sizes[target], exact = map(int, output.split())
        assert (one_less, exact) == (Status.MEMORY_ALLOCATION_FAILED, Status.OK)
    assert sizes[CORTEX_M4F] < sizes[HOST]


@pytest.mark.parametrize("language", ["c", "c++"])
def test_the_targets_compiler_enforces_the_budget(write_header, language):
    check = "-fsyntax-only", "-ffreestanding", f"-I{INCLUDE}", "-x", language
    header = write_header("--budget", "6000")
    call(*CORTEX_M4F.compiler, *check, header)
    with pytest.raises(RuntimeError, match="needs more than its budget"):
        call(*HOST.compiler, *check, header)

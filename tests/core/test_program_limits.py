"""A small file that asks for too much is refused at once."""

import pytest

import firmstep
from firmstep.lowlevel import lib
from support.instructions import OneInstruction, Operand
from support.optimizers import limit_address_space, run_python
from support.programs import Draft

TOO_MUCH = "would reach outside its memory, or run for days"


def spinning(sizes, **stage):
    """It copies one number again and again."""
    still = [0] * len(sizes)
    operands = [Operand(still)], [Operand(still, region="constant")]
    return OneInstruction("map", sizes, *operands, [("copy", 0, 1)], **stage)


@pytest.mark.parametrize(
    ("most", "too_much"),
    [
        (spinning([1 << 22, 1 << 22]), spinning([1 << 22, (1 << 22) + 1])),
        (spinning([1 << 30, 4]), spinning([1 << 30, 1 << 30, 16])),  # which wraps to 0 in 64 bits
        (spinning([1 << 20], extent=1 << 24), spinning([1 << 21], extent=1 << 24)),
        (spinning([1 << 22] * 2, repeats=16), spinning([1 << 22] * 2, repeats=17)),
    ],
    ids=["an instruction", "overflow", "every slice", "a routine"],
)
def test_a_program_that_would_run_for_days_does_not_open(most, too_much):
    most.open()
    with pytest.raises(firmstep.InvalidExternalData, match=TOO_MUCH):
        too_much.open()


def test_work_memory_ends_at_2_gib(tmp_path):
    draft = Draft()
    draft.header.routines[lib.FSTEP_EVALUATION].work_size = 1 << 29
    with pytest.raises(firmstep.InvalidExternalData, match=TOO_MUCH):
        firmstep.load_program(draft.save(tmp_path / "net.fprog"))


def test_a_giant_arena_costs_nothing_until_a_session_asks_for_it(tmp_path):
    draft = Draft()
    draft.header.routines[lib.FSTEP_EVALUATION].work_size = (1 << 29) - 1
    code = f"""{limit_address_space(100 << 20)}
    program = firmstep.load_program(sys.argv[1])
    assert "2 GiB" in str(program.plan)
    for budget in (None, "1GiB"):
        try:
            program.session(budget=budget)
        except firmstep.MemoryAllocationFailed as failure:
            print(failure.required == program.plan.nbytes > 1 << 31)
    """
    assert run_python(code, draft.save(tmp_path / "net.fprog")).split() == ["True", "True"]


def test_weights_may_not_share_their_bytes(tmp_path):
    """Each would get moments of its own, so a megabyte could ask for gigabytes."""
    draft = Draft()
    weight = draft.tensor(lib.FSTEP_ROLE_WEIGHT)
    weight.sizes[0] *= 4
    with pytest.raises(firmstep.InvalidExternalData, match="its weights overlap"):
        firmstep.load_program(draft.save(tmp_path / "net.fprog"))


def test_a_huge_file_of_another_kind_is_not_read(tmp_path):
    with (path := tmp_path / "net.fprog").open("wb") as file:
        file.write(b"\xff" * 200)
        file.truncate(5 << 30)
    code = f"""{limit_address_space(100 << 20)}
    try:
        firmstep.load_program(sys.argv[1])
    except firmstep.InvalidExternalData as failure:
        print(failure)
    """
    assert "is not a firmstep program" in run_python(code, path)

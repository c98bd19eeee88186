"""A checkpoint from a 64-bit host means the same to a Cortex-M, which writes the same bytes."""

from cross import CORE, CORTEX_M4F, ON_BOARD, ROOT, SMALL

import firmstep
from support.checkpoints import trained


def test_weights_alone_cross_with_the_same_bits(tmp_path):
    opt = trained(shapes={"w": (5, 7), "b": (37,)})
    opt.save(tmp_path / "host.fstep", properties={"past 32 bits": 2**40})
    (tmp_path / "target.fstep").touch()
    source = ROOT / "tests/targets/exchange_weights.c"
    program = CORTEX_M4F.link(tmp_path / "program", *SMALL, source, *ON_BOARD, *CORE)
    assert CORTEX_M4F.run(program).split() == ["32", "0", "0", "0"]

    firmstep.SGD(opt.params).save(tmp_path / "expected.fstep", weights_only=True)
    assert (tmp_path / "target.fstep").read_bytes() == (tmp_path / "expected.fstep").read_bytes()

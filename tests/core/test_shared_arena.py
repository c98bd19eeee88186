"""Other code in the package can share its arena, lock and threads with an optimizer."""

import pytest

from firmstep import AdamW, InvalidArgument, plan
from firmstep._base.arena import Arena
from firmstep._base.threads import thread_pool
from support.optimizers import bits, ones, run_python


def test_an_optimizer_lives_in_the_rest_of_an_arena():
    size = 200_000
    total = 4 * size + plan([(size,)]).nbytes
    arena, pool = Arena.private(total, total), thread_pool(2)
    own, rest = arena.split(4 * size)
    own.occupy()
    weights = own.memory.view("float32")
    weights[:] = 1
    opt, alone = AdamW([weights], arena=rest, threads=pool), AdamW([ones(size)])
    for each in (opt, alone):
        each.step([3 * ones(size)])
    assert bits(opt) == bits(alone) and opt.memory == alone.memory
    assert opt.handle.lock is arena.lock and opt.handle.threads is pool and opt.threads == 2
    for taken in (own, rest):
        with pytest.raises(InvalidArgument, match="lives in this arena"):
            AdamW([ones(1)], arena=taken)


def test_a_forked_child_can_use_a_lent_arena_unless_the_parent_sees_it_too():
    output = run_python("""
    import mmap
    from firmstep._base.arena import Arena

    g = np.ones(3, np.float32)
    for arena in Arena.private(2**20, 2**20), Arena.borrow(mmap.mmap(-1, 2**20)):
        opt = firmstep.AdamW([g.copy()], arena=arena.split(64)[1])
        if os.fork() == 0:
            try:
                print(opt.step([g]).applied, flush=True)
            except firmstep.InvalidState:
                print("refused", flush=True)
            os._exit(0)
        os.wait()
    """)
    assert output.split() == ["True", "refused"]

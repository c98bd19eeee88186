"""Worker threads, fork, calls from two threads, and Ctrl-C."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from firmstep import SGD, AdamW, Checkpoint
from support.interrupts import interrupt
from support.optimizers import bits, ones, run_python

LARGE = """
    import time
    w, g = np.zeros(1 << 19, np.float32), np.ones(1 << 19, np.float32)
    others = set(os.listdir("/proc/self/task"))

    def workers():
        return set(os.listdir("/proc/self/task")) - others

    def eventually(condition):
        return any(condition() or time.sleep(0.01) for _ in range(3000))
"""


def test_workers_start_for_large_steps_only_sleep_when_idle_and_end_with_the_optimizer():
    output = run_python(f"""{LARGE}
    def activity():
        files = [open(f"/proc/self/task/{{id}}/status") for id in sorted(workers())]
        return [line for file in files for line in file if "ctxt" in line or "State" in line]

    def idle():
        before = activity()
        time.sleep(0.1)
        return before == activity() and "".join(before).count("sleeping") == 2

    opt = firmstep.SGD([w, np.ones(100, np.float32)], threads=3)
    opt.step([None, g[:100]])
    print(len(workers()))
    opt.step([g, None])
    print(len(workers()), any(idle() for _ in range(200)))
    del opt
    print(eventually(lambda: not workers()))
    """)
    assert output.split() == ["0", "2", "True", "True"]


def test_a_forked_child_inherits_no_half_step_and_gets_workers_of_its_own():
    output = run_python(f"""{LARGE}
    import signal, threading, warnings
    warnings.simplefilter("ignore", DeprecationWarning)
    opt, stop = firmstep.SGD([w], lr=1, momentum=1e-20, threads=2), threading.Event()

    def train():
        while not stop.is_set():
            opt.step([g])

    trainer = threading.Thread(target=train)
    trainer.start()
    for _ in range(10):
        time.sleep(0.005)
        if os.fork() == 0:
            signal.alarm(30)
            opt.step([g])
            right = (w == -opt.step_count).all() and len(os.listdir("/proc/self/task")) == 2
            del opt
            os._exit(not right)
        if os.wait()[1]:
            break
        print("child is right")
    stop.set()
    trainer.join()
    print((w == -opt.step_count).all(), (opt.state[0]["momentum_buffer"] == 1).all())
    """)
    assert output.splitlines() == ["child is right"] * 10 + ["True True"]


def test_a_forked_child_cannot_write_to_an_arena_that_it_shares_with_its_parent(tmp_path):
    code = """
    g = np.ones(3, np.float32)
    opt = firmstep.AdamW([g.copy()], arena=firmstep.file_arena(sys.argv[1], 4096))
    if os.fork() == 0:
        try:
            opt.step([g])
        except firmstep.InvalidState as error:
            print(error, flush=True)
        os._exit(0)
    os.wait()
    opt.step([g])
    print(opt.step_count)
    """
    assert run_python(code, tmp_path).endswith("make a new optimizer after the fork\n1\n")


@pytest.mark.parametrize("size", [10, 150_000])
def test_steps_from_several_threads_take_turns(size):
    opt = SGD({"a": 0 * ones(size), "b": 0 * ones(size)}, lr=1, threads=2)

    def train(slope):
        gradients = {"a": slope * ones(size), "b": slope * ones(size)}
        for _ in range(200):
            assert opt.step(gradients).grad_norm == pytest.approx(slope * (2 * size) ** 0.5)
            opt.lr = 1

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(train, [1, 2, 4]))
    assert {*opt.params["a"], *opt.params["b"]} == {-1400}
    assert opt.step_count == 600


@pytest.mark.parametrize(
    "action",
    [
        lambda opt: opt.step({"a": 2 * ones(2, 3), "b": 2 * ones(4)}),
        lambda opt: opt.step([2 * ones(3, 2).T, None]),
        lambda opt: opt.bind({"b": 2 * ones(4)}),
        lambda opt: opt.add_group({"c": ones(5)}),
        lambda opt: opt.groups[0].update(lr=0.5, eps=0.5),
        lambda opt: setattr(opt, "lr", 0.5),
        lambda opt: opt.restore(
            Checkpoint(
                params={"a": 2 * ones(2, 3), "b": 2 * ones(4)},
                frozen={"f": ones(1)},
                properties={"epoch": 1},
            )
        ),
    ],
    ids=["step", "strided step", "bind", "add_group", "update", "lr", "restore"],
)
def test_ctrl_c_at_any_point_of_a_call_leaves_all_of_it_or_none(action):
    def outcome(at):
        groups = [{"params": {"a": ones(2, 3)}}, {"params": {"b": ones(4)}}]
        opt = AdamW(groups, budget="4KiB", defer_state=True)
        opt.bind({"a": ones(2, 3)})
        opt.step({"a": ones(2, 3), "b": ones(4)})
        interrupted = interrupt(lambda: action(opt), at)
        other_thread = threading.Thread(target=opt.step, daemon=True)
        other_thread.start()
        other_thread.join(30)
        assert not other_thread.is_alive(), "the interrupt left the lock held"
        opt.step({name: -ones(*w.shape) for name, w in opt.params.items()})
        return interrupted, (bits(opt), opt.memory, [*opt.frozen], opt.properties)

    (_, none), (_, whole) = outcome(0), outcome(-1)
    assert none != whole
    for at in itertools.count():
        interrupted, state = outcome(at)
        assert state in (none, whole)
        if not interrupted:
            break
    assert at > 3


def test_real_interrupts_never_leave_half_a_step():
    output = run_python(f"""{LARGE}
    import signal
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    opt = firmstep.SGD([w[:1000], w[1000:]], lr=1, threads=2)
    for attempt in range(50):
        try:
            signal.setitimer(signal.ITIMER_REAL, 1e-4 * (attempt + 1))
            while True:
                opt.step([g[:1000], g[1000:]])
        except KeyboardInterrupt:
            print((w == -opt.step_count).all())
    """)
    assert output.split() == ["True"] * 50

"""Limits on the address space, and quotas of CPU time."""

import pytest

from support.optimizers import limit_address_space, run_python

MIB = 2**20
ONES = """
    def ones(mib):
        return np.ones(mib << 18, np.float32)
"""


@pytest.mark.parametrize("kind", ["RLIMIT_AS", "RLIMIT_DATA"])
@pytest.mark.parametrize("budget", ["380MiB", "1GiB", "1TiB"])
def test_an_unused_budget_leaves_the_program_its_address_space(kind, budget):
    output = run_python(f"""{ONES}{limit_address_space(400 * MIB, kind)}
    opt = firmstep.AdamW([ones(1)], lr=0.5, weight_decay=0, budget="{budget}", threads=1)
    opt.add_group([ones(20)])
    opt.step([ones(1), ones(20)])
    activations = np.empty(250 << 20, np.uint8)
    print(round(opt.params["1"][-1], 4), opt.memory.budget > 300 << 20)
    """)
    assert output.split() == ["0.5", "True"]


def test_many_unused_budgets_leave_half_of_it():
    output = run_python(f"""{limit_address_space(400 * MIB)}
    many = [firmstep.AdamW([np.ones(9, "f")], budget=f"{{1 << n % 12}}MiB") for n in range(200)]
    print(np.empty(180 << 20, np.uint8).size >> 20)
    """)
    assert output == "180\n"


def test_a_budget_that_fits_well_can_be_used_whole():
    output = run_python(f"""{ONES}{limit_address_space(400 * MIB)}
    opt = firmstep.AdamW([ones(1)], budget="180MiB")
    opt.add_group([ones(88)])
    print(opt.memory.used >> 20)
    """)
    assert output == "178\n"


@pytest.mark.parametrize(
    "growth",
    [
        "opt.add_group([ones(100)], momentum=0.9)",
        "opt.groups[0].momentum = 0.9",
        "opt.add_group([w := ones(100)], momentum=0.9); opt.step([None, w.copy()])",
    ],
)
def test_growth_beyond_the_limit_names_it_and_not_the_budget(growth):
    output = run_python(f"""{ONES}
    first = ones(100)
    {limit_address_space(300 * MIB)}
    opt = firmstep.SGD([first], budget="1TiB", defer_state={"step" in growth}, threads=1)
    try:
        {growth}
    except firmstep.MemoryAllocationFailed as error:
        print(error)
    """)
    assert "the system could spare only" in output and "ulimit -v" in output


def test_the_sum_of_gradients_fits_where_the_budget_was_cut_short():
    output = run_python(f"""{ONES}
    import types
    w, g = ones(100), ones(100)
    module = types.SimpleNamespace(parameters=[w], forward_backward=lambda: (0, [g]))
    {limit_address_space(200 * MIB)}
    opt = firmstep.SGD([w], lr=0.5, budget="1TiB", threads=1)
    session = firmstep.Session(module, opt, accumulate=2)
    session.train_step(), session.train_step()
    print(w[-1])
    """)
    assert output == "0.5\n"


def test_a_system_that_never_overcommits_gives_what_it_can():
    output = run_python("""
    import mmap

    def strict(descriptor, size, *, real=mmap.mmap, **keywords):
        if size > 50 << 20:
            raise OSError(12, "Cannot allocate memory")
        return real(descriptor, size, **keywords)

    mmap.mmap = type("mmap", (mmap.mmap,), {"__new__": lambda _, *a, **k: strict(*a, **k)})
    opt = firmstep.AdamW([np.ones(9, "f")], budget="1TiB")
    print(opt.add_group([np.ones(100_000, "f")]).names)
    """)
    assert output == "['1']\n"


V1 = "4:memory:/other\n3:cpu,cpuacct:/pod/job\n2:cpuset:/\n0::/"
V2 = "0::/pod/job"


def v1(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": quota, f"{folder}/cpu.cfs_period_us": 50000}


@pytest.mark.parametrize(
    ("groups", "mounted", "files", "threads"),
    [
        (V2, "/", {"pod/job/cpu.max": "300000 100000"}, 3),
        (V2, "/", {"pod/job/cpu.max": "150000 100000", "pod/cpu.max": "max 100000"}, 2),
        (V2, "/", {"pod/job/cpu.max": "max 100000", "pod/cpu.max": "10000 100000"}, 1),
        (V2, "/", {"pod/job/cpu.max": "max 100000", "other/cpu.max": "10000 100000"}, 6),
        (V2, "/", {"pod/job/cpu.max": "6400000 100000"}, 6),
        ("0::/", "/", {"cpu.max": "200000 100000"}, 2),
        (V1, "/", v1("pod/job", 200000) | v1("pod", 100000) | v1(".", -1), 2),
        (V1, "/", v1("pod/job", -1), 6),
        (V1, "/pod/job", v1(".", 150000), 3),
        ("", "/", {}, 6),
    ],
)
def test_the_default_threads_keep_to_a_cgroups_quota(tmp_path, groups, mounted, files, threads):
    place = str(tmp_path / "c group").replace(" ", "\\040")
    kind = "cgroup cgroup rw,cpu,cpuacct" if groups == V1 else "cgroup2 cgroup2 rw"
    mounts = f"1 0 8:1 / / rw - ext4 /dev/sda1 rw\n2 1 0:3 {mounted} {place} rw shared:9 - {kind}"
    files = {f"c group/{name}": text for name, text in files.items()}
    for name, text in {**files, "cgroup": groups, "mountinfo": mounts}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    code = """
    import builtins
    real = builtins.open
    builtins.open = lambda name, *a, **k: real(name.replace("/proc/self", sys.argv[1]), *a, **k)
    os.sched_getaffinity = lambda _: range(6)
    print(*(firmstep.SGD([np.ones(1, "f")], threads=n).threads for n in (None, 5)))
    """
    assert run_python(code, tmp_path).split() == [str(threads), "5"]

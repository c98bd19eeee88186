"""Measures branch coverage of runtime/src under the C and core tests. Needs clang and llvm.

Fails if the whole or the engine alone is below the target, or if a place that makes an error
never ran. Arguments go to pytest.
"""

import bisect
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from support.native import CORE, ENGINE, POOL, ROOT, build

TARGET_PERCENT = 95
WORK = ROOT / "build/coverage"
C_PROGRAMS = [
    "tests/c/*.c",
    *(f"tests/core/checkpoints/{name}.c" for name in ("faults", "real_parts", "kernels")),
]
TESTS = [
    *("tests/core", "tests/engine/test_c_api.py"),
    # These spend minutes on building programs of their own, which are not instrumented.
    "--ignore=tests/core/test_c_core.py",
    "--deselect=tests/core/test_program_executor.py::test_no_access_strays",
    "--deselect=tests/core/test_program_executor.py::test_threads_do_not_race",
]
INSTRUMENT = ["-fprofile-instr-generate", "-fcoverage-mapping"]

ONLY_IN_FIRMWARE = (
    "FSTEP_NOT_LINKED"  # a full build lacks no kernel; tests/targets makes this error
)
HEADER = (ROOT / "runtime/include/firmstep.h").read_text()
REASONS = re.findall(r"FSTEP_\w+", HEADER.split("enum fstep_reason")[1].split("}")[0])
MAKES_ERROR = re.compile(
    rf"(?<!fstep_status )fstep_(fail|refuse_file)\(|(return|[?:]| =) ({'|'.join(REASONS)})\b"
)


def run(*command, **environment):
    environment |= {"LLVM_PROFILE_FILE": f"{WORK}/%p-%m.profraw"}
    subprocess.run(command, env=os.environ | environment, cwd=ROOT, check=True)


def build_package():
    """An instrumented copy, so that the checkout keeps its own extension."""
    shutil.copytree(ROOT / "python", WORK / "python")
    shutil.copy(ROOT / "cffi_build.py", WORK)
    (WORK / "runtime").symlink_to(ROOT / "runtime")
    flags = " ".join([*INSTRUMENT, f"-fcoverage-prefix-map={WORK}={ROOT}"])
    run(sys.executable, WORK / "cffi_build.py", CC="clang", LDSHARED="clang -shared", CFLAGS=flags)
    return next(WORK.glob("python/firmstep/_ffi*.so"))


def untaken_errors(file):
    """A segment is [line, column, count, ...], and lasts until the next."""
    path, segments = Path(file["filename"]), file["segments"]
    for number, line in enumerate(path.read_text().splitlines(), 1):
        for place in MAKES_ERROR.finditer(line):
            at = bisect.bisect(segments, [number, place.end()]) - 1
            is_comment = line.lstrip().startswith(("/*", "* "))
            if segments[at][2] == 0 and not is_comment and ONLY_IN_FIRMWARE not in line:
                yield f"{path.name}:{number}: {line.strip()}"


def main():
    shutil.rmtree(WORK, ignore_errors=True)
    WORK.mkdir(parents=True)
    library = build_package()
    for pattern in C_PROGRAMS:
        sources = *ROOT.glob(pattern), *CORE
        run(build(WORK / "program", *INSTRUMENT, *sources, compiler="clang"))
    programs = ROOT / "tests/core/programs"
    sources = programs / "run.c", POOL, *CORE, *ENGINE
    harness = build(WORK / "program", *INSTRUMENT, *sources, "-lm", compiler="clang")
    run(harness, *programs.glob("*.fprog"))
    tests = sys.argv[1:] or TESTS
    run(sys.executable, "-m", "pytest", "-q", *tests, PYTHONPATH=str(WORK / "python"))
    # A test that limits the size of its files leaves a broken profile.
    run(
        "llvm-profdata",
        "merge",
        "--failure-mode=all",
        *WORK.glob("*.profraw"),
        "-o",
        WORK / "all.profdata",
    )

    def llvm_cov(*command):
        inputs = library, f"-instr-profile={WORK}/all.profdata", ROOT / "runtime/src"
        return subprocess.check_output(["llvm-cov", *command, *inputs], text=True)

    listing = llvm_cov("show", "--show-branches=count", "--show-expansions")
    (WORK / "listing.txt").write_text(listing)
    rows = [line.split() for line in llvm_cov("report").splitlines() if "%" in line]
    counts = {name: (int(total) - int(missed), int(total)) for name, *_, total, missed, _ in rows}
    engine = [pair for name, pair in counts.items() if name.startswith("engine/")]
    counts["ENGINE"] = tuple(map(sum, zip(*engine, strict=True)))
    percents = {name: 100 * taken / total for name, (taken, total) in counts.items() if total}
    for name, percent in percents.items():
        print(f"{name:30} {counts[name][0]:5} of {counts[name][1]:5} branches {percent:7.2f}%")
    files = json.loads(llvm_cov("export", "--skip-functions"))["data"][0]["files"]
    untaken = [place for file in files for place in untaken_errors(file)]
    print(f"Error returns never taken: {len(untaken)}", *untaken, sep="\n")
    print(f"Each line and branch is in {WORK}/listing.txt")
    return bool(untaken) or min(percents["TOTAL"], percents["ENGINE"]) < TARGET_PERCENT


if __name__ == "__main__":
    sys.exit(main())

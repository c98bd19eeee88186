"""Compiles runtime/ into firmstep._ffi: as Hatchling's build hook, or in place when run."""

import shutil
import sys
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from cffi import FFI
from hatchling.builders.hooks.plugin.interface import BuildHookInterface

ROOT = Path(__file__).resolve().parent
RUNTIME = ROOT / "runtime"
HEADERS = [RUNTIME / f"include/firmstep{part}.h" for part in ("", "_program", "_engine")]
HEADERS += sorted(RUNTIME.glob("host/firmstep_*.h"))

# Fused multiply-add would change the last bit on some CPUs and not on others.
FLAGS = ["-std=c11", "-O2", "-g0", "-ffp-contract=off", "-fno-math-errno", "-fvisibility=hidden"]

# One build then serves every later Python. Free-threaded ones, and PyPy, have no stable ABI.
STABLE_ABI = sys.implementation.name == "cpython" and not sysconfig.get_config_var(
    "Py_GIL_DISABLED"
)


def declarations(header: Path) -> str:
    """Cuts the cdef out of a header, so that the two cannot drift apart."""
    return header.read_text().split("/* cdef: begin */")[1].split("/* cdef: end */")[0]


def build() -> Path:
    ffi = FFI()
    for header in HEADERS:
        ffi.cdef(declarations(header))
    ffi.set_source(
        "firmstep._ffi",
        "".join(f'#include "{header.name}"\n' for header in HEADERS),
        sources=sorted(str(source) for source in RUNTIME.rglob("*.c")),
        include_dirs=[str(header.parent) for header in HEADERS],
        libraries=["m"],
        extra_compile_args=[*FLAGS, "-pthread"],
        extra_link_args=["-pthread"],
        py_limited_api=STABLE_ABI,
    )
    with tempfile.TemporaryDirectory() as scratch:
        built = Path(ffi.compile(tmpdir=scratch))
        target = ROOT / "python/firmstep" / ("_ffi.abi3.so" if STABLE_ABI else built.name)
        target.unlink(missing_ok=True)  # a running process may have the old file mapped
        shutil.copy(built, target)
    return target


class ExtensionHook(BuildHookInterface[Any]):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        build_data["artifacts"].append(build().relative_to(ROOT).as_posix())
        if version != "editable":  # for firmstep.runtime_path()
            build_data["force_include"][str(RUNTIME)] = "firmstep/runtime"
        build_data["pure_python"] = False
        if STABLE_ABI:
            platform = sysconfig.get_platform().replace("-", "_").replace(".", "_")
            build_data["tag"] = f"cp310-abi3-{platform}"
        else:
            build_data["infer_tag"] = True


if __name__ == "__main__":
    build()

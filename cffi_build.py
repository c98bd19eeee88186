"""Compiles runtime/ into firmstep._ffi: as Hatchling's build hook, or in place when run."""

import shutil
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from cffi import FFI
from hatchling.builders.hooks.plugin.interface import BuildHookInterface

ROOT = Path(__file__).resolve().parent
RUNTIME = ROOT / "runtime"
HEADERS = [RUNTIME / "include/firmstep.h", *sorted(RUNTIME.glob("host/firmstep_*.h"))]

# Fused multiply-add would change the last bit on some CPUs and not on others.
FLAGS = ["-std=c11", "-O2", "-g0", "-ffp-contract=off", "-fno-math-errno", "-fvisibility=hidden"]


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
        py_limited_api=True,
    )
    with tempfile.TemporaryDirectory() as scratch:
        built = Path(ffi.compile(tmpdir=scratch))
        target = ROOT / "python/firmstep/_ffi.abi3.so"
        target.unlink(missing_ok=True)  # a running process may have the old file mapped
        shutil.copy(built, target)
    return target


class ExtensionHook(BuildHookInterface[Any]):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        platform = sysconfig.get_platform().replace("-", "_").replace(".", "_")
        build_data["artifacts"].append(build().relative_to(ROOT).as_posix())
        if version != "editable":  # for firmstep.runtime_path()
            build_data["force_include"][str(RUNTIME)] = "firmstep/runtime"
        build_data["pure_python"] = False
        build_data["tag"] = f"cp310-abi3-{platform}"


if __name__ == "__main__":
    build()

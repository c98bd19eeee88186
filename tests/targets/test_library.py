"""runtime/ in other people's builds."""

import shutil
import sys
import zipfile

import pytest
from cross import CORE, CORTEX_M4F, INCLUDE, ROOT, WARNINGS, call

import firmstep

PROGRAM = """
#include <firmstep.h>
#include <firmstep_threads.h>

static unsigned char arena[FSTEP_ARENA_BOUND(1, 1, 1, 1, 2, FSTEP_FLOAT32)];

int main() {
    float w = 1, g = 1;
    const fstep_tensor parameter{"w", &w, FSTEP_FLOAT32, 0, nullptr, nullptr};
    const fstep_tensor gradient{"w", &g, FSTEP_FLOAT32, 0, nullptr, nullptr};
    fstep_config config{};
    config.algorithm = fstep_adamw();
    const fstep_group_spec group{fstep_default_hyper(config.algorithm), &parameter, 1, nullptr};
    fstep_optimizer *optimizer;
    fstep_pool_destroy(fstep_pool_create(2));
    return fstep_create(&config, &group, 1, arena, sizeof arena, &optimizer, nullptr) ||
           fstep_step(optimizer, &gradient, 1, nullptr, nullptr) || !(w > 0.998f && w < 0.999f);
}
"""


def cmake(source, build, *options):
    call("cmake", "-S", source, "-B", build, *options)
    call("cmake", "--build", build)


def run_application(folder, get_firmstep, *options):
    (folder / "main.cpp").write_text(PROGRAM)
    (folder / "CMakeLists.txt").write_text(f"""
        cmake_minimum_required(VERSION 3.21)
        project(application C CXX)
        add_compile_options({" ".join(WARNINGS)} -ffast-math)
        {get_firmstep}
        add_executable(application main.cpp)
        target_link_libraries(application firmstep::firmstep firmstep::host)
    """)
    cmake(folder, folder / "build", *options)
    call(folder / "build/application")
    symbols = call("nm", folder / "build/application")
    assert "fstep_step" in symbols
    assert "engine" not in symbols and "program" not in symbols


def test_add_subdirectory_with_clang(tmp_path):
    compilers = "-DCMAKE_C_COMPILER=clang", "-DCMAKE_CXX_COMPILER=clang++"
    run_application(tmp_path, f'add_subdirectory("{firmstep.runtime_path()}" firmstep)', *compilers)


def test_the_wheels_copy_installs_and_find_package_finds_it(tmp_path):
    call(sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, ROOT)
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(tmp_path / "site")
    script = "import sys; sys.path.insert(0, '.'); import firmstep; print(firmstep.runtime_path())"
    runtime = call(sys.executable, "-c", script, cwd=tmp_path / "site").strip()
    assert runtime == str(tmp_path / "site/firmstep/runtime")
    cmake(runtime, tmp_path / "library")
    call("cmake", "--install", tmp_path / "library", "--prefix", tmp_path / "prefix")
    shutil.rmtree(tmp_path / "site")
    prefix = f"-DCMAKE_PREFIX_PATH={tmp_path}/prefix"
    run_application(tmp_path, "find_package(firmstep REQUIRED)", prefix)


def test_cmake_cross_compiles_for_bare_metal(tmp_path):
    compiler, *flags = CORTEX_M4F.compiler
    settings = {
        "SYSTEM_NAME": "Generic",
        "TRY_COMPILE_TARGET_TYPE": "STATIC_LIBRARY",
        "BUILD_TYPE": "MinSizeRel",
        "C_COMPILER": compiler,
        "C_FLAGS": " ".join(flags + WARNINGS),
    }
    cmake(ROOT / "runtime", tmp_path, *(f"-DCMAKE_{k}={v}" for k, v in settings.items()))
    (library,) = tmp_path.glob("*.a")
    assert " T fstep_step\n" in call("arm-none-eabi-nm", library)


@pytest.mark.parametrize(
    "flag",
    ["-ffast-math", "-funsafe-math-optimizations", "-fsingle-precision-constant", "-mfpmath=387"],
)
def test_a_flag_that_would_change_the_bits_is_refused(flag):
    with pytest.raises(RuntimeError, match=r"compile (it|firmstep) with"):
        call("gcc", "-fsyntax-only", f"-I{INCLUDE}", flag, CORE[0])

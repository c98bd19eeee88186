"""Where the C library's sources are."""

from pathlib import Path


def runtime_path() -> Path:
    """The folder with CMakeLists.txt, include/ and src/: the very core that this package runs.

    >>> (runtime_path() / "include/firmstep.h").is_file()
    True
    """
    package = Path(__file__).resolve().parents[1]
    shipped = package / "runtime"
    return shipped if shipped.is_dir() else package.parents[1] / "runtime"  # an editable install

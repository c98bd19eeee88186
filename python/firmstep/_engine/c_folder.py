"""Writes a program's C folder: the runtime's own folder, less host/, with the model added."""

from pathlib import Path

from .._base.errors import AccessFailed, InvalidArgument
from .._base.files import FilePath, expand, replacing
from .._base.runtime import runtime_path
from .c_sources import linked_header, model_header, model_source, without_notes
from .image import Image
from .session import ProgramSession

_LIST = "firmstep_files.txt"  # of all that was written, which is all that may be replaced


def write_c_folder(session: ProgramSession, image: Image, path: FilePath) -> None:
    runtime = runtime_path()
    sources = [
        runtime / "CMakeLists.txt",
        *runtime.glob("include/*.h"),
        *runtime.glob("src/**/*.*"),
    ]
    files = {source.relative_to(runtime).as_posix(): source.read_bytes() for source in sources}
    program = without_notes(image)
    files["include/firmstep_model.h"] = model_header(session, image, len(program)).encode()
    files["src/firmstep_model.c"] = model_source(session, program).encode()
    files["src/engine/linked.h"] = linked_header(image).encode()
    folder = Path(expand(path))
    try:
        _update(folder, files)
    except OSError as cause:
        raise AccessFailed(f"cannot write {folder}: {cause.strerror or cause}") from cause


def _update(folder: Path, files: dict[str, bytes]) -> None:
    """The list is written first, so that a folder left half written can be written again."""
    listed = folder / _LIST
    ours = set(listed.read_text(errors="replace").splitlines()) if listed.exists() else set()
    for name in sorted(files.keys() - ours):
        if (folder / name).exists():
            raise InvalidArgument(
                f"{folder / name} was not written by firmstep, and would be replaced; "
                "give the C folder a path of its own"
            )
    _write(listed, _lines(ours | files.keys()))
    for name, content in files.items():
        _write(folder / name, content)
    for file in list(folder.rglob("*")):  # another release's sources would spoil the build
        if file.relative_to(folder).as_posix() in ours - files.keys():
            file.unlink()
    _write(listed, _lines(set(files)))


def _lines(names: set[str]) -> bytes:
    return "".join(f"{name}\n" for name in sorted(names)).encode()


def _write(path: Path, content: bytes) -> None:
    """An unchanged file keeps its date, so a build does not compile it again."""
    if not path.exists() or path.read_bytes() != content:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as file:
            file.write(content)

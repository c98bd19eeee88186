"""What a command may print, and which files it may replace."""

import math
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from .._base.errors import AccessFailed, InvalidArgument
from .._base.files import FilePath, expand
from .._base.tensors import format_name, format_shape
from .._formats.kinds import Kind, check_replaceable

PICTURES = ".png", ".svg", ".pdf"


def escaped(text: str) -> str:
    """One line that cannot steer the terminal, whatever a file's names and text have put in it."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def _escaped_lines(text: str) -> str:
    return "\n".join(map(escaped, text.split("\n")))


def finite(loss: float | None) -> float | None:
    """JSON has no NaN or infinity."""
    return loss if loss is not None and math.isfinite(loss) else None


def tensor_lines(title: str, tensors: Mapping[str, Any]) -> Iterator[str]:
    """A table of each name's "dtype" and "shape", as --json gives them. The shape may be None."""
    if tensors:
        values = sum(math.prod(t["shape"]) for t in tensors.values() if t["shape"] is not None)
        yield f"\n{title}: {len(tensors):,}, with {values:,} values"
    width = min(max((len(format_name(name)) for name in tensors), default=0), 60)
    for name, tensor in tensors.items():
        sizes = "" if tensor["shape"] is None else format_shape(tensor["shape"])
        yield f"  {format_name(name):{width}}  {tensor['dtype']:8}  {sizes}".rstrip()


def show(text: str) -> None:
    """Prints a result."""
    encoding = sys.stdout.encoding or "utf-8"
    try:
        print(
            _escaped_lines(text).encode(encoding, "backslashreplace").decode(encoding), flush=True
        )
    except BrokenPipeError:  # as after `| head`. Python would flush again as it exits
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def remark(text: str) -> None:
    """Prints what is no part of the result, where a pipe does not take it."""
    print(_escaped_lines(text), file=sys.stderr)


def refuse_to_replace(path: str) -> None:
    """A slip of the hand, or a shell pattern that matches two files, must not cost a file."""
    if os.path.isfile(path) and os.path.getsize(path):
        raise InvalidArgument(f"{path} exists; give --force to replace it")


def checked_output(option: str, path: FilePath, allowed: Sequence[Kind | str], force: bool) -> Path:
    """Called before the work, so that none is wasted. `allowed` has kinds, or plain suffixes."""
    output = Path(expand(path))
    by_suffix = {each if isinstance(each, str) else str(each.suffix): each for each in allowed}
    if output.suffix not in by_suffix or output.is_dir():
        raise InvalidArgument(f"{option} must be a {' or '.join(by_suffix)} file, not {output}")
    if not os.access(output.parent, os.W_OK):
        raise AccessFailed(f"cannot write {output}: its folder is missing or read-only")
    if output.exists() and not os.access(output, os.W_OK):
        raise AccessFailed(f"cannot write {output}: it is read-only")
    if isinstance(kind := by_suffix[output.suffix], Kind):
        check_replaceable(output, kind)
    if not force:
        refuse_to_replace(str(output))
    return output


def same_file(first: FilePath, second: FilePath | None) -> bool:
    return second is not None and Path(expand(first)).resolve() == Path(expand(second)).resolve()

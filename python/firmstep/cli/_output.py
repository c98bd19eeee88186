"""What a command may print, and which files it may replace."""

import os

from .._base.errors import InvalidArgument


def escaped(text: str) -> str:
    """One line that cannot steer the terminal, whatever a file's names and text have put in it."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def refuse_to_replace(path: str) -> None:
    """A slip of the hand, or a shell pattern that matches two files, must not cost a file."""
    if os.path.isfile(path) and os.path.getsize(path):
        raise InvalidArgument(f"{path} exists; give --force to replace it")

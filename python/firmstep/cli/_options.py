"""Options are None unless the user gave them, so that none is ignored in silence."""

import argparse
from collections.abc import Iterable
from typing import Any

from .._base.errors import InvalidArgument


def given(args: argparse.Namespace, *names: str) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(args, name, None)) is not None}


def refuse_options(args: argparse.Namespace, names: Iterable[str], why: str) -> None:
    for name in given(args, *names):
        raise InvalidArgument(f"--{name.replace('_', '-')} {why}")

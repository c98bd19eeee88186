"""What a model's inputs and outputs mean in the user's data. It is stored with the model."""

import json
from typing import Any, NamedTuple

from .._base.errors import InvalidExternalData

KEY = "firmstep.data"
"""Its name in a program's notes, an ONNX model's metadata and a checkpoint's properties."""


class Schema(NamedTuple):
    """None stands for what nobody has said."""

    columns: list[str] | None = None
    label: list[str] | None = None
    classes: list[str] | None = None
    window: int | None = None
    stride: int | None = None
    loss: str | None = None
    origin: str | None = None
    """A checksum of the weights that training started from."""

    @classmethod
    def parse(cls, text: Any, path: str) -> "Schema":
        """Keys that a later release may add are passed over."""
        try:
            fields = json.loads(text or "{}")
            schema = cls(*map(fields.get, cls._fields))
        except (AttributeError, TypeError, ValueError, RecursionError):
            schema = None
        if schema is None or not all(map(_is_sound, cls._fields, schema)):
            raise InvalidExternalData(f"{path} is damaged: its {KEY} is not what firmstep wrote")
        return schema

    def text(self) -> str:
        return json.dumps({key: value for key, value in self._asdict().items() if value})

    def overridden(self, options: Any) -> "Schema":
        """By any attributes of the same names that are not None.

        The columns stay, since that option holds patterns, which only a table can resolve.
        """
        given = {key: getattr(options, key, None) for key in self._fields if key != "columns"}
        for key in ("label", "classes"):  # the weights have learned these in the stored order
            if sorted(given[key] or ()) == sorted(getattr(self, key) or ()):
                del given[key]
        return self._replace(**{key: value for key, value in given.items() if value is not None})


def _is_sound(key: str, value: Any) -> bool:
    if value is None:
        return True
    if key in ("window", "stride"):
        return type(value) is int
    if key in ("loss", "origin"):
        return isinstance(value, str)
    return isinstance(value, list) and all(isinstance(name, str) for name in value)

"""Lets `entry["exp_avg"]` read an int8 moment, whose entry holds only its encoded bytes."""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._base.errors import InvalidState
from ._internals import as_plain_tensors, is_sharded, write_count
from ._moments import Moment


class Int8Entry(dict[str, Any]):
    moments: list[Moment]

    def _moment(self, key: object) -> Moment | None:
        return next((m for m in self.moments if m.key == key and m.find(self) is not None), None)

    def __missing__(self, key: str) -> Tensor:
        if (moment := self._moment(key)) is None:
            raise KeyError(key)
        # A DTensor cannot have another class, but torch refuses to edit one from inference mode.
        with torch.inference_mode(sharded := is_sharded(moment.parameter)):
            values = moment.convert(self[moment.key_for("int8")], "float32")
            return values if sharded else values.data.as_subclass(DecodedMoment)

    def __contains__(self, key: object) -> bool:
        return super().__contains__(key) or self._moment(key) is not None

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def pop(self, key: str, *default: Any) -> Any:
        if (moment := self._moment(key)) is None:
            return super().pop(key, *default)
        value = self[key]
        for each in moment.all_keys:
            super().pop(each, None)
        return value

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


class DecodedMoment(Tensor):
    """A copy, so an edit would not reach the state. It refuses them, and so do its views."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return as_plain_tensors(partial(cls._call, func, args, kwargs or {}))

    @classmethod
    def _call(cls, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        copies = [t for t in _tensors_in([args, *kwargs.values()]) if isinstance(t, cls)]
        before = [(write_count(copy), copy.data_ptr()) for copy in copies]
        result = func(*args, **kwargs)
        if before != [(write_count(copy), copy.data_ptr()) for copy in copies]:
            raise InvalidState(
                "an int8 moment is read as a decoded copy, so an edit in place would be lost; "
                'assign to its key, as in state[p]["exp_avg"] = state[p]["exp_avg"] * 0'
            )
        storages = [copy.untyped_storage() for copy in copies]
        for tensor in _tensors_in(result):
            if tensor.layout == torch.strided and tensor.untyped_storage() in storages:
                tensor.__class__ = cls
        if isinstance(result, np.ndarray):
            result.flags.writeable = False
        return result

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)  # type: ignore[no-untyped-call]

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.clone()


def _tensors_in(value: object) -> list[Tensor]:
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in _tensors_in(item)]
    return [value] if isinstance(value, Tensor) else []

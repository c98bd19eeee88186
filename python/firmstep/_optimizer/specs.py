"""Turns the `params` argument, in any of its forms, into the core's group specs."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from .._base.errors import InvalidArgument
from .._base.tensors import Array, Tensors, TensorTable, as_parameter, named
from .._base.torch_memory import Watch, watch_all
from .._settings import Algorithm, make_hyper
from ..lowlevel import ffi


def as_group(params: Tensors) -> Mapping[str, Any]:
    """A group dict as it is, or one made of bare tensors."""
    if isinstance(params, Mapping) and isinstance(params.get("params"), Mapping | list | Iterator):
        return params
    return {"params": params}


def as_groups(params: Tensors) -> list[Mapping[str, Any]]:
    """A list of group dicts, in which a lone tensor stands for a list of one."""
    if isinstance(params, Iterator):
        params = list(params)
    if isinstance(params, list | tuple) and any(isinstance(item, Mapping) for item in params):
        if not all(isinstance(item, Mapping) and "params" in item for item in params):
            raise InvalidArgument('each parameter group must be a dict with the key "params"')
        return [
            {**g, "params": [g["params"]]} if hasattr(g["params"], "shape") else g for g in params
        ]
    return [as_group(params)]


class GroupSpecs:
    """An array of fstep_group_spec, and all that it points at.

    `convert` turns each tensor into an array or a shape. Unnamed tensors are numbered from
    `first_index`, across the groups.
    """

    def __init__(
        self,
        algorithm: Algorithm,
        groups: list[Mapping[str, Any]],
        defaults: Mapping[str, Any],
        convert: Callable[[Any, str], Array | tuple[int, ...]],
        first_index: int = 0,
    ) -> None:
        self.count = len(groups)
        self.cdata = ffi.new("fstep_group_spec[]", self.count)
        self.tensors: list[Any] = []
        #: Those of the arrays whose memory is torch's.
        self.watched: dict[str, Watch] = {}
        names: list[str] = []
        self.defaults = make_hyper(algorithm, defaults)
        for spec, group in zip(self.cdata, groups, strict=True):
            pairs = named(group["params"], "parameter", first_index + len(names))
            names += [name for name, _ in pairs]
            self.tensors += [convert(tensor, name) for name, tensor in pairs]
            if convert is as_parameter:
                self.watched |= watch_all(pairs)
            own = {key: value for key, value in group.items() if key != "params"}
            hyper = make_hyper(algorithm, own, self.defaults)
            spec.hyper, spec.count = hyper[0], len(pairs)
        self.table = TensorTable("parameter", names, self.tensors)
        first = self.table.cdata
        for spec in self.cdata:
            spec.tensors = first
            first += spec.count

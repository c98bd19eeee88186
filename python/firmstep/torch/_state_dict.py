"""State dicts that torch's optimizers can read, and that `weights_only=True` accepts."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from .._base.errors import InvalidArgument
from ._internals import is_sharded
from ._moments import SEE_INT8, moments_of, state_dtype_of
from ._settings import ParamGroup
from ._views import FLOAT32_LIMIT

StateDict = dict[str, Any]


def pack(
    packed: StateDict,
    groups: list[ParamGroup],
    exact: Mapping[Tensor, dict[str, Any]],
    keys: tuple[str, ...],
    state_dtype: str | None,
) -> None:
    """Finishes, in place, what torch.optim.Optimizer.state_dict has begun."""
    for group, saved in zip(groups, packed["param_groups"], strict=True):
        # The schedule is an object, which belongs to the program. Its position is saved.
        if saved.pop("schedule", None) is None:
            saved.pop("schedule_step", None)
        for index, parameter in zip(saved["params"], group["params"], strict=True):
            if entry := packed["state"].get(index):
                entry = dict(exact.get(parameter, entry) if exact else entry)
                packed["state"][index] = _pack_entry(entry, parameter, keys, state_dtype)


def _pack_entry(
    entry: dict[str, Any], parameter: Tensor, keys: tuple[str, ...], state_dtype: str | None
) -> dict[str, Any]:
    if state_dtype is None and f"{keys[0]}_int8" not in entry:  # nothing to convert or mark
        return entry
    packed = dict(entry)
    for moment in moments_of(parameter, keys):
        for key in moment.all_keys:
            packed.pop(key, None)
        if (tensor := moment.find(entry)) is None:
            continue
        chosen = state_dtype or state_dtype_of(tensor)
        # Encoded bytes cannot be resharded. bfloat16 can, and holds every int8 value exactly.
        if chosen == "int8" and is_sharded(parameter):
            chosen = "bfloat16"
        if chosen == "int8":
            packed[moment.key] = SEE_INT8
        packed[moment.key_for(chosen)] = moment.convert(tensor, chosen)
    if state_dtype == "float32" and isinstance(step := packed.get("step"), Tensor):
        if "exp_avg" not in keys:
            del packed["step"]  # which torch's SGD would carry along without counting
        elif step <= FLOAT32_LIMIT:
            packed["step"] = step.float()
    return packed


def complete(group: ParamGroup, present: ParamGroup, defaults: Mapping[str, Any]) -> None:
    """A group that torch saved lacks our settings, and perhaps its own newer ones."""
    if (key := "betas" if "betas" in defaults else "momentum") not in group:
        raise InvalidArgument(f"the state dict has no {key!r}; is it another algorithm's?")
    for key in present.keys() & {*defaults, "schedule", "initial_lr"}:
        group.setdefault(key, present[key])


@dataclass
class _Sealed:
    """Hides an entry from torch's loader, which would cast all its tensors to float32."""

    entry: Any


def seal(saved: StateDict) -> StateDict:
    return {**saved, "state": {key: _Sealed(entry) for key, entry in saved["state"].items()}}


def unseal(value: Any) -> Any:
    """A copy of the entry, so that the caller's dict is never edited."""
    entry = value.entry if isinstance(value, _Sealed) else value
    return dict(entry) if isinstance(entry, Mapping) else entry

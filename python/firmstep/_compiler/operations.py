"""Turns the expressions of a map into a list of operations on numbered slots."""

from typing import NamedTuple

from .steps import Access, Apply, Expression, Step, once_per_step


class Operation(NamedTuple):
    function: str
    result: int
    arguments: tuple[int, ...]


class MapCode(NamedTuple):
    """Slots number the step's operands, and then the temporaries."""

    operations: list[Operation]
    temporaries: int


@once_per_step
def map_code(step: Step) -> MapCode:
    operations = _single_assignments(step)
    # A temporary's slot is free again after its last use, even for that operation's result.
    first = len(step.operands)
    last_use = {slot: i for i, operation in enumerate(operations) for slot in operation.arguments}
    slots = {slot: slot for slot in range(first)}
    free: list[int] = []
    used = 0
    for index, (function, result, arguments) in enumerate(operations):
        free += [slots[a] for a in dict.fromkeys(arguments) if a >= first and last_use[a] == index]
        if result >= first:
            slots[result], used = (free.pop(), used) if free else (first + used, used + 1)
        operations[index] = Operation(function, slots[result], tuple(slots[a] for a in arguments))
    return MapCode(operations, used)


def _single_assignments(step: Step) -> list[Operation]:
    """Every result has a slot of its own, and equal work is done once."""
    operations: list[Operation] = []
    reads = {access: slot for slot, access in enumerate(step.reads, len(step.writes))}
    known: dict[tuple[str, tuple[int, ...]], int] = {}

    def compute(value: Expression, into: int | None = None) -> int:
        if isinstance(value, Access):
            return reads[value]
        key = value.function, tuple(compute(argument) for argument in value.arguments)
        if key not in known:
            known[key] = len(step.operands) + len(operations) if into is None else into
            operations.append(Operation(key[0], known[key], key[1]))
        return known[key]

    for output, value, mode in zip(step.outputs, step.inputs, step.modes, strict=True):
        slot = step.writes.index(output) if output in step.writes else None
        if mode == "store":
            found = compute(value, slot)
            if slot is not None and found != slot:
                operations.append(Operation("copy", slot, (found,)))
            reads[output] = found
            continue
        assert slot is not None
        found = compute(value)
        if len(step.writes) <= found < len(step.operands) and not any(step.operands[found].strides):
            found = compute(Apply("copy", (value,)))  # a reduction reads whole tiles
        operations.append(Operation(mode, slot, (found,)))
    return operations

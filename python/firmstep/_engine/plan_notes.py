"""What the compiler noted about a plan, for its table and its picture. Sizes are in floats."""

from typing import Any

from .image import Image

BLOCK_KINDS = ("activations", "slices", "gradients")


def plan_notes(image: Image) -> dict[str, Any] | None:
    """They come from a file, so they are checked. A program need not have any."""
    facts: dict[str, Any] | None = image.notes.get("plan")
    try:
        if facts is None or _are_sound(facts):
            return facts
    except (AttributeError, KeyError, TypeError, ValueError):
        pass
    raise image.corrupt("its note 'plan' makes no sense")


def _are_sound(facts: dict[str, Any]) -> bool:
    times, names = facts["stage times"], facts["recomputed layers"][:]
    sizes = [*facts["weights by layer"].values(), *facts["activations by layer"].values(), *times]
    for kind, offset, size, first, last, *layer in facts["blocks"]:
        if kind not in BLOCK_KINDS or not first <= last <= len(times):
            return False
        sizes += offset, size, first, last
        names += layer
    return (
        all(isinstance(size, int) and 0 <= size < 1 << 62 for size in sizes)
        and all(isinstance(name, str) for name in names)
        and 0 <= facts["extra work"] < 1e6
        and isinstance(facts["runs in slices"], bool)
    )

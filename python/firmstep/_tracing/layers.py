"""Says which layer of a model an operator or a failure comes from, and what to do about it."""

import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from torch import fx, nn

from .._base.errors import InvalidArgument

PACKED_SEQUENCE = (
    "pack_padded_sequence gives shapes that depend on the data; "
    "run on the padded batch, and mask or gather the results by length"
)
SHAPE_FROM_DATA = (
    "the shape of a result depends on the data; keep the whole tensor, and mask it with torch.where"
)
VALUE_FROM_DATA = (
    "Python code reads a tensor's value, as in a data-dependent branch, loop or size; "
    "choose with torch.where, and give sizes as plain numbers"
)
CUMULATIVE_AVERAGE = (
    "momentum=None reads the count of batches in Python; give a momentum, such as 0.1"
)


def describe(path: str, kind: str) -> str:
    """A layer in words, given its name in the model and the name of its class."""
    kind = kind.rpartition(".")[2]
    return f"layer '{path}' ({kind})" if path else f"{kind}.forward"


def layer_of(node: fx.Node) -> str:
    """The innermost layer whose forward recorded this node of an exported graph."""
    stack = list(node.meta.get("nn_module_stack", {}).values())
    return describe(*stack[-1]) if stack else "the model"


def refusal(layer: str, cause: object) -> str:
    reason = str(cause).strip().partition("\n")[0]
    return f"cannot trace {layer}: {reason}"


@contextmanager
def blaming_a_layer(
    model: nn.Module, explain: Callable[[Exception, nn.Module], str] | None = None
) -> Iterator[None]:
    """Turns a failure into an InvalidArgument that names the innermost layer on its traceback."""
    try:
        yield
    except Exception as error:
        layers = {id(layer): (path, layer) for path, layer in model.named_modules()}
        frames = traceback.walk_tb(error.__traceback__)
        selves = [id(model), *(id(frame.f_locals.get("self")) for frame, _ in frames)]
        *_, (path, layer) = (layers[key] for key in selves if key in layers)
        cause = explain(error, layer) if explain else error
        raise InvalidArgument(refusal(describe(path, type(layer).__name__), cause)) from error

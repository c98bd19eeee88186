"""Say which layer of a model an operator or a failure comes from."""

import re
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from torch import fx, nn

from .._base.errors import InvalidArgument


def _describe(path: str, kind: str) -> str:
    kind = kind.rpartition(".")[2]
    return f"layer '{path}' ({kind})" if path else f"{kind}.forward"


def layer_of(node: fx.Node) -> str:
    """The innermost layer whose forward recorded this node of an exported graph."""
    stack = list(node.meta.get("nn_module_stack", {}).values())
    return _describe(*stack[-1]) if stack else "the model"


def layers_using(text: str, layers: Mapping[str, set[str]]) -> str:
    """The layers behind the operators that a text mentions, given those of each, as "aten.mm"."""
    # Lowering renames views to copies, and writes in place to pure operators.
    names = re.findall(r"aten(?:::|\.)(\w+?)(_copy|_functional)?\b", text)
    traced = (f"aten.{name}{suffix}" for name, added in names for suffix in (added, "", "_"))
    return ", ".join(sorted({x for name in traced for x in layers.get(name, ())})) or "the model"


@contextmanager
def blaming_a_layer(model: nn.Module) -> Iterator[None]:
    """Turns a failure into a refusal that names the innermost layer on its traceback."""
    try:
        yield
    except Exception as error:
        layers = {id(layer): (path, type(layer).__name__) for path, layer in model.named_modules()}
        frames = traceback.walk_tb(error.__traceback__)
        selves = [id(model), *(id(frame.f_locals.get("self")) for frame, _ in frames)]
        *_, innermost = (layers[key] for key in selves if key in layers)
        raise InvalidArgument(refusal(_describe(*innermost), error)) from error


def refusal(layer: str, cause: object) -> str:
    reason = str(cause).strip().partition("\n")[0]
    return f"cannot export {layer}: {reason}"

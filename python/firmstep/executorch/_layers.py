"""Say which layer of a model an operator or a failure comes from."""

import traceback

from torch import fx, nn


def _describe(path: str, kind: str) -> str:
    kind = kind.rpartition(".")[2]
    return f"layer '{path}' ({kind})" if path else f"{kind}.forward"


def layer_of(node: fx.Node) -> str:
    """The innermost layer whose forward recorded this node of an exported graph."""
    stack = list(node.meta.get("nn_module_stack", {}).values())
    return _describe(*stack[-1]) if stack else "the model"


def layer_that_raised(error: BaseException, model: nn.Module) -> str:
    """The innermost layer on the traceback."""
    layers = {id(layer): (path, type(layer).__name__) for path, layer in model.named_modules()}
    selves = [id(frame.f_locals.get("self")) for frame, _ in traceback.walk_tb(error.__traceback__)]
    return _describe(*layers[[id(model), *filter(layers.__contains__, selves)][-1]])


def refusal(layer: str, cause: object) -> str:
    reason = str(cause).strip().partition("\n")[0]
    return f"cannot export {layer}: {reason}"

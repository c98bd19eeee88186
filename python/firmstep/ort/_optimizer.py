"""Builds the optimizer that an optimizer graph describes."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from .._base.files import FilePath
from .._base.tensors import Tensors
from .._formats.source import Malformed, opened
from .._optimizer.algorithms import SGD, AdamW
from ._graph import Node, read_graph

_MAX_BYTES = 2**18  # real ones hold no tensors, and have a few kilobytes at most
_DOMAIN = "com.microsoft"
_ADAMW, _SGD, _CLIP = "AdamWOptimizer", "SGDOptimizerV2", "InplaceClipGradNorm"

# The operators' own defaults, which are not what ONNX Runtime's generator writes.
_DEFAULTS: dict[str, dict[str, Any]] = {
    _ADAMW: {
        "alpha": float(np.float32(0.9)),
        "beta": float(np.float32(0.999)),
        "epsilon": float(np.float32(1e-8)),
        "weight_decay": float(np.float32(0.01)),
        "adam_mode": 0,
        "correct_bias": 1,
    },
    _SGD: {},
    _CLIP: {"max_norm": 1.0, "norm_type": "fro"},
}
_GRADIENTS_INPUT = {_ADAMW: 3, _SGD: 2}
_UPDATE_SIGNAL_INPUT = {_ADAMW: 6, _SGD: 3}
_VARIANTS = {0: "torch", 1: "huggingface"}


def optimizer_from_graph(path: FilePath, params: Tensors, **keywords: Any) -> AdamW | SGD:
    """The AdamW or SGD, with its clipping, that an optimizer graph (.onnx or .ort) describes.

    A graph holds no rate, schedule or parameters. `keywords` go to the optimizer and win over the
    graph. Without `lr` the rate is 0.001, as in ONNX Runtime.
    """
    with opened(path) as source:
        if source.size > _MAX_BYTES:
            raise Malformed(f"has {source.size:,} bytes, which is too many for an optimizer graph")
        kind, settings = _translate(read_graph(source).nodes)
    return kind(params, **{**settings, **keywords})


def _translate(nodes: list[Node]) -> tuple[type[AdamW | SGD], dict[str, Any]]:
    node, clip = _pick(nodes)
    attributes = _attributes(node)
    settings = _adamw_settings(attributes) if node.op_type == _ADAMW else {}
    if any(node.inputs[_UPDATE_SIGNAL_INPUT[node.op_type] :]):
        raise Malformed("has an update signal; remove it, and leave out step() to skip an update")
    if clip:
        settings["max_grad_norm"] = _max_norm(clip, node)
    return AdamW if node.op_type == _ADAMW else SGD, settings


def _pick(nodes: list[Node]) -> tuple[Node, Node | None]:
    """The optimizer node and the clip node. To ignore any other would change the training."""
    contributed = [node for node in nodes if node.domain == _DOMAIN]
    clips = [node for node in contributed if node.op_type == _CLIP]
    optimizers = [node for node in contributed if node.op_type in (_ADAMW, _SGD)]
    if len(optimizers) > 1:
        raise Malformed(f"has {len(optimizers)} optimizer nodes, not one: {_listed(optimizers)}")
    if not optimizers:
        raise Malformed(
            f"has no optimizer node that firmstep knows ({_DOMAIN}'s {_ADAMW} or {_SGD}); "
            f"it has {_listed(nodes) or 'no nodes at all'}"
        )
    if others := [node for node in nodes if node not in optimizers + clips[:1]] + clips[1:]:
        raise Malformed(f"has nodes besides the optimizer and one clip: {_listed(others)}")
    return optimizers[0], clips[0] if clips else None


def _listed(nodes: list[Node]) -> str:
    names = sorted({f"{node.domain or 'ai.onnx'}.{node.op_type}" for node in nodes})
    return ", ".join(map(repr, names[:8])) + (" and more" if names[8:] else "")


def _attributes(node: Node) -> dict[str, Any]:
    defaults = _DEFAULTS[node.op_type]
    for name, value in node.attributes.items():
        if name not in defaults:
            raise Malformed(f"gives {node.op_type} the unknown attribute {name!r}")
        wanted = type(defaults[name])
        # ClipGradNorm(1) writes an integer. ONNX Runtime refuses it, but its meaning is plain.
        if not isinstance(value, float | int if wanted is float else wanted):
            raise Malformed(f"gives {node.op_type} a {name} that is no {wanted.__name__}")
    return {**defaults, **node.attributes}


def _adamw_settings(attributes: Mapping[str, Any]) -> dict[str, Any]:
    mode, correct_bias = attributes["adam_mode"], attributes["correct_bias"]
    if (mode, correct_bias) not in ((0, 1), (1, 0), (1, 1)):
        raise Malformed(
            f"has adam_mode {mode} with correct_bias {correct_bias}, "
            "which ONNX Runtime does not define"
        )
    return {
        "betas": (attributes["alpha"], attributes["beta"]),
        "eps": attributes["epsilon"],
        "weight_decay": attributes["weight_decay"],
        "variant": _VARIANTS[mode],
        "correct_bias": correct_bias,
    }


def _max_norm(clip: Node, optimizer: Node) -> float:
    attributes = _attributes(clip)
    if attributes["norm_type"] != "fro":
        raise Malformed(f"clips by the norm {attributes['norm_type']!r}; only 'fro' is defined")
    if not set(clip.outputs) & set(optimizer.inputs[_GRADIENTS_INPUT[optimizer.op_type] :][:1]):
        raise Malformed("has a clip node that does not feed the optimizer's gradients")
    return float(attributes["max_norm"])

"""Runs a model and then undoes whatever that changed."""

import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from ..._base.errors import InvalidArgument
from .weights import Weights

_SEED = 0x5EED  # any will do, if it is not one that a model would choose itself


class Sandbox(ExitStack):
    """Within it, the model has copies of its buffers, and the trained weights require gradients.

    Afterwards its attributes, its modes and the random generators are put back.
    """

    def __init__(self, model: nn.Module, weights: Weights, training: bool) -> None:
        super().__init__()
        self._layers = dict(model.named_modules())
        self._model, self._weights, self._training = model, weights, training

    def __enter__(self) -> "Sandbox":
        try:
            self._set_up()
        except BaseException:  # such as Ctrl-C, after which `with` would not call __exit__
            self.close()
            raise
        return self

    def _set_up(self) -> None:
        self.enter_context(torch.inference_mode(False))
        self.enter_context(torch.random.fork_rng(devices=[]))
        self.callback(random.setstate, random.getstate())
        self.callback(np.random.set_state, np.random.get_state())
        # Evaluation has a fused path of its own, in which padded positions come out differently.
        self.callback(
            torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled()
        )
        torch.backends.mha.set_fastpath_enabled(False)
        for name, parameter in self._weights.parameters.items():
            self.callback(parameter.requires_grad_, parameter.requires_grad)
            parameter.requires_grad_(name in self._weights.trained)
        for layer in self._layers.values():
            for container in (vars(layer), *vars(layer).values()):
                if isinstance(container, dict | list | set):
                    self.callback(_refill, container, _contents(container))
            layer.training &= self._training  # not by eval(), which may merge LoRA weights
        names = {id(buffer): name for name, buffer in self._weights.buffers.items()}
        self._buffers = [
            (layer, key, names[id(buffer)])
            for layer in self._layers.values()
            for key, buffer in layer._buffers.items()
            if buffer is not None
        ]
        self._at_first = self._at_last_start = dict(self._attributes())
        self._reset()

    def buffers(self) -> dict[str, Tensor]:
        """The buffers as they are now. The model may have assigned new tensors to them."""
        return {name: getattr(layer, key) for layer, key, name in self._buffers}

    def refuse_new_tensors(self) -> None:
        for name, parameter in self._model.named_parameters():
            if parameter is not self._weights.parameters.get(name):
                raise InvalidArgument(f"it makes the parameter '{name}' in forward; make it before")
        for name, buffer in self.buffers().items():
            before = self._weights.buffers[name]
            if buffer is None or (buffer.shape, buffer.dtype) != (before.shape, before.dtype):
                raise InvalidArgument(f"it changes the shape or the type of the buffer '{name}'")

    def start_again(self, is_live: Callable[[Tensor], bool]) -> None:
        """Prepares a second pass. Results that the model has kept become NaN, to show any use."""

        def spoil(tensor: Tensor) -> Tensor:
            if isinstance(tensor, nn.Parameter) or not is_live(tensor):
                return tensor
            return torch.full_like(tensor, torch.nan if tensor.is_floating_point() else 0)

        for layer in self._layers.values():
            for attributes in (vars(layer), layer._buffers):
                for key, value in attributes.items():
                    if isinstance(value, Tensor | tuple | list):
                        attributes[key] = tree_map_only(Tensor, spoil, value)
        self._at_last_start = dict(self._attributes())
        self._reset()

    def changed_attributes(self) -> list[str]:
        return [name for name, value in self._attributes() if value is not self._at_first.get(name)]

    def changing_numbers(self) -> list[str]:
        """Python's numbers that the latest pass has changed, such as a count of calls."""
        numbers = [(n, value) for n, value in self._attributes() if isinstance(value, int | float)]
        return [
            name for name, value in numbers if repr(value) != repr(self._at_last_start.get(name))
        ]

    def _attributes(self) -> Iterator[tuple[str, Any]]:
        for path, layer in self._layers.items():
            for key, value in vars(layer).items():
                yield repr(f"{path}.{key}".lstrip(".")), value

    def _reset(self) -> None:
        torch.default_generator.manual_seed(_SEED)
        copies = {name: buffer.detach().clone() for name, buffer in self._weights.buffers.items()}
        for layer, key, name in self._buffers:
            layer._buffers[key] = copies[name]


def _contents(container: Any) -> Any:
    return dict(container) if isinstance(container, dict) else list(container)


def _refill(container: Any, contents: Any) -> None:
    """One that is unchanged is left alone, since it may be read-only, as a configuration is."""
    if _ids(container) != _ids(contents):
        container.clear()
        (container.extend if isinstance(container, list) else container.update)(contents)


def _ids(container: Any) -> list[int]:
    values = container.values() if isinstance(container, dict) else ()
    return [*map(id, container), *map(id, values)]

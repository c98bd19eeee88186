"""The reference models in JAX, in the forms that XLA runs fastest, from torch's first weights.
Channels come last."""

from functools import singledispatch

import jax
import jax.numpy as jnp
import models
import optax
from torch import nn

jax.config.update("jax_cpu_enable_async_dispatch", False)  # saves a hand-over between threads

_WITHOUT_WEIGHTS = {
    nn.Identity: lambda x: x,
    nn.ReLU: jax.nn.relu,
    nn.GELU: lambda x: jax.nn.gelu(x, approximate=False),
    nn.Flatten: lambda x: jnp.moveaxis(x, -1, 1).reshape(len(x), -1),
    nn.AdaptiveAvgPool1d: lambda x: x.mean(1),
    nn.AdaptiveAvgPool2d: lambda x: x.mean((1, 2)),
}


class Run:
    """One forward pass, which applies torch's layers to JAX's arrays."""

    def __init__(self, names, weights, statistics):
        self._names, self._weights, self.statistics = names, weights, dict(statistics)

    def name(self, tensor):
        return self._names[tensor]

    def __getitem__(self, parameter):
        return 0 if parameter is None else self._weights[self.name(parameter)]

    def __call__(self, layer, x):
        return apply(layer, x, self)


@singledispatch
def apply(layer, x, run):
    return _WITHOUT_WEIGHTS[type(layer)](x)


@apply.register
def _sequence(layers: nn.Sequential, x, run):
    for layer in layers:
        x = run(layer, x)
    return x


@apply.register
def _linear(layer: nn.Linear, x, run):
    return x @ run[layer.weight] + run[layer.bias]


@apply.register
def _embedding(layer: nn.Embedding, x, run):
    return run[layer.weight][x]


@apply.register(nn.Conv1d)
@apply.register(nn.Conv2d)
def _convolution(layer, x, run):
    kernel, padding = run[layer.weight], [(n, n) for n in layer.padding]
    if layer.groups == 1:
        axes = ("NWC", "WIO", "NWC") if x.ndim == 3 else ("NHWC", "HWIO", "NHWC")
        y = jax.lax.conv_general_dilated(x, kernel, layer.stride, padding, dimension_numbers=axes)
        return y + run[layer.bias]
    # For a depthwise layer, shifted products are far faster than XLA's grouped convolution.
    padded = jnp.pad(x, [(0, 0), *padding, (0, 0)])
    (height, width), (down, across) = x.shape[1:3], layer.stride
    return run[layer.bias] + sum(
        padded[:, i : i + height : down, j : j + width : across] * kernel[i, j, 0]
        for i in range(kernel.shape[0])
        for j in range(kernel.shape[1])
    )


@apply.register(nn.MaxPool1d)
@apply.register(nn.MaxPool2d)
def _max_pool(layer, x, run):
    """As a reshape, since the gradient of `reduce_window` is slow."""
    size, (rows, *image, channels) = layer.kernel_size, x.shape
    x = x[(slice(None), *(slice(n - n % size) for n in image))]
    windows = x.reshape(rows, *(m for n in image for m in (n // size, size)), channels)
    return windows.max(tuple(range(2, windows.ndim - 1, 2)))


def _normalized(layer, x, mean, variance, run):
    return (x - mean) * jax.lax.rsqrt(variance + layer.eps) * run[layer.weight] + run[layer.bias]


@apply.register
def _layer_norm(layer: nn.LayerNorm, x, run):
    return _normalized(layer, x, x.mean(-1, keepdims=True), x.var(-1, keepdims=True), run)


@apply.register(nn.BatchNorm1d)
@apply.register(nn.BatchNorm2d)
def _batch_norm(layer, x, run):
    axes, count = tuple(range(x.ndim - 1)), x.size // x.shape[-1]
    mean, variance = x.mean(axes), x.var(axes)
    unbiased = variance * count / (count - 1)
    for buffer, value in (layer.running_mean, mean), (layer.running_var, unbiased):
        name = run.name(buffer)
        run.statistics[name] += layer.momentum * (value - run.statistics[name])
    return _normalized(layer, x, mean, variance, run)


@apply.register
def _residual(block: models.Residual, x, run):
    return jax.nn.relu(run(block.body, x) + run(block.skip, x))


@apply.register
def _gru(layer: models.LastState, x, run):
    rnn = layer.rnn

    def cell(state, from_input):
        given = jnp.split(from_input, 3, -1)
        own = jnp.split(state @ run[rnn.weight_hh_l0] + run[rnn.bias_hh_l0], 3, -1)
        reset, keep = jax.nn.sigmoid(given[0] + own[0]), jax.nn.sigmoid(given[1] + own[1])
        return keep * state + (1 - keep) * jnp.tanh(given[2] + reset * own[2]), None

    inputs = x.swapaxes(0, 1) @ run[rnn.weight_ih_l0] + run[rnn.bias_ih_l0]
    return jax.lax.scan(cell, jnp.zeros((len(x), rnn.hidden_size)), inputs)[0]


@apply.register
def _transformer_block(block: models.TransformerBlock, x, run):
    qkv = run(block.qkv, run(block.norm1, x)).reshape(*x.shape[:2], 3, block.heads, -1)
    mixed = jax.nn.dot_product_attention(*jnp.unstack(qkv, axis=2), is_causal=True)
    x += run(block.out, mixed.reshape(x.shape))
    return x + run(block.mlp, run(block.norm2, x))


def _weights_of(model):
    """With the axes (outputs, inputs, *window) turned into (*window, inputs, outputs)."""
    weights = {}
    for prefix, layer in model.named_modules():
        for name, weight in layer.named_parameters(prefix, recurse=False):
            if weight.ndim > 1 and not isinstance(layer, nn.Embedding):
                weight = weight.permute(*range(2, weight.ndim), 1, 0)
            weights[name] = jnp.array(weight.detach().numpy())
    return weights


def training_step(model, batch, learning_rate):
    names = {tensor: name for name, tensor in model.state_dict(keep_vars=True).items()}
    optimizer = optax.adamw(learning_rate, weight_decay=0.01)

    def loss_of(weights, statistics, x, labels=None):
        run = Run(names, weights, statistics)
        y = run(model.net, x)
        if labels is None:
            return jnp.square(y - x).mean(), run.statistics
        return optax.softmax_cross_entropy_with_integer_labels(y, labels).mean(), run.statistics

    def update(state, *arrays):
        weights, statistics, moments = state
        differentiated = jax.value_and_grad(loss_of, has_aux=True)
        (loss, statistics), gradients = differentiated(weights, statistics, *arrays)
        changes, moments = optimizer.update(gradients, moments, weights)
        return loss, (optax.apply_updates(weights, changes), statistics, moments)

    x = batch[0].movedim(1, -1) if isinstance(model.net[0], nn.Conv1d | nn.Conv2d) else batch[0]
    arrays = [jnp.array(tensor.numpy()) for tensor in (x, *batch[1:])]
    weights = _weights_of(model)
    statistics = {n: jnp.array(b.numpy()) for n, b in model.named_buffers() if "running" in n}
    state, update = (
        (weights, statistics, optimizer.init(weights)),
        jax.jit(update, donate_argnums=0),
    )

    def step():
        nonlocal state
        loss, state = update(state, *arrays)
        return loss.block_until_ready()

    return step

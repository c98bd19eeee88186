"""A model is captured whole, or refused with the layer, the cause and a remedy."""

import subprocess
import sys
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils import checkpoint as checkpoints
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

from firmstep import InvalidArgument
from firmstep._tracing.capture import capture
from firmstep._tracing.guard import guarded_forward
from support.layers import Apply

X = torch.linspace(-2, 2, 24).view(3, 2, 4)


def packed(x):
    return pack_padded_sequence(x, (x[:, 0, 0] < 9).long() + 1, batch_first=True)


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (Apply(lambda x: x if x.sum() > 0 else -x), "data-dependent branch.*torch.where"),
        (Apply(lambda x: x if torch.equal(x, -x) else -x), "reads a tensor's value"),
        (Apply(lambda x: x * float(x.detach().sum())), "reads a tensor's value"),
        (Apply(lambda x: x * x.detach().numpy().max()), "reads a tensor's value"),
        (Apply(lambda x: x[x > 0]), "shape of a result depends on the data.*mask"),
        (Apply(lambda x: x[: x.argmax()]), "shape of a result depends on the data"),
        (nn.BatchNorm1d(2, momentum=None), "momentum=None.*such as 0.1"),
        (Apply(lambda x: packed(x).data), "pack_padded_sequence.*padded batch"),
        (Apply(lambda x: pad_packed_sequence(packed(x))[0]), "pack_padded_sequence"),
        (nn.Sequential(Apply(packed), nn.GRU(4, 4)), "pack_padded_sequence"),
    ],
)
def test_what_cannot_be_traced_is_named_in_the_models_terms(layer, message, capsys):
    with pytest.raises(InvalidArgument, match=rf"layer '1[.\d]*' \(\w+\): .*{message}"):
        capture(nn.Sequential(nn.Linear(4, 4), layer), [X])
    assert "def forward" not in capsys.readouterr().err


@pytest.mark.parametrize("view", [torch.t, torch.detach, lambda weight: weight.data[:2].T])
@pytest.mark.parametrize("keep", [setattr, nn.Module.register_buffer])
def test_a_view_of_a_weight_that_would_go_stale_is_refused(view, keep):
    model = nn.Sequential(nn.Linear(4, 4), Apply(lambda x: x @ model[1].tied))
    keep(model[1], "tied", view(model[0].weight))
    with pytest.raises(InvalidArgument, match=r"layer '1' .*tied' is a view of a parameter"):
        capture(model, [X])


def test_tensors_that_only_lie_beside_a_weight_are_no_views_of_it():
    model, memory = nn.BatchNorm1d(2), torch.ones(3, 2)
    model.running_mean, model.weight.data, model.running_var = memory
    assert capture(model, [X]).graph_signature.parameters == ("weight", "bias")


class Checkpointed(nn.Module):
    def __init__(self, call):
        super().__init__()
        self.call, self.block = call, nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))

    def forward(self, x):
        return self.call(self.block, x)


def operators(model, x):
    guarded_forward(model, [x])
    return [node.target for node in capture(model, [x]).graph.nodes if node.op == "call_function"]


SELECTIVE = partial(checkpoints.create_selective_checkpoint_contexts, [torch.ops.aten.tanh.default])


@pytest.mark.parametrize(
    "call",
    [
        partial(checkpoint, use_reentrant=True),
        partial(checkpoint, use_reentrant=False),
        partial(checkpoint, use_reentrant=False, context_fn=SELECTIVE),
        lambda block, x: checkpoint_sequential(block, 2, x, use_reentrant=True),
    ],
)
def test_a_checkpoint_gives_the_graph_of_the_plain_call(call):
    assert operators(Checkpointed(call), X) == operators(Checkpointed(lambda f, x: f(x)), X)


@pytest.mark.parametrize("reentrant", [True, False])
def test_so_does_the_gradient_checkpointing_of_transformers(reentrant):
    from transformers import GPT2Config, GPT2Model

    config = GPT2Config(vocab_size=8, n_embd=4, n_layer=1, n_head=1, use_cache=False)
    model, tokens = GPT2Model(config), torch.arange(6).view(2, 3)
    plain = operators(model, tokens)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert operators(model, tokens) == plain


def test_capturing_needs_no_executorch():
    code = """
import sys, torch
sys.modules["executorch"] = None
from firmstep._tracing import capture, guard, parameters
model, batch = torch.nn.Linear(2, 1), [torch.ones(2)]
parameters.trained_parameters(model, [guard.guarded_forward(model, batch)])
print(capture.capture(model, batch).graph)
"""
    assert "aten.linear" in subprocess.check_output([sys.executable, "-c", code], text=True)

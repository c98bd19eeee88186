"""The executor's faster ways: batch norm's own loops, and when threads share the work."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import firmstep
from engine.compare import assert_trains_like_torch, randomised
from firmstep.lowlevel import lib
from support.instructions import shortcuts
from support.programs import Draft, snapshot


class Normalised(nn.Module):
    """Batch norm before a ReLU, a pool and a residual, and after a bias."""

    def __init__(self, channels):
        super().__init__()
        self.convs = nn.ModuleList(
            nn.Conv2d(channels, channels, 3, padding=1, bias=index == 1) for index in range(3)
        )
        self.norms = nn.ModuleList(nn.BatchNorm2d(channels) for _ in range(3))
        self.head = nn.Conv2d(channels, 2, 3, padding=1)

    def forward(self, x):
        a, b, c = (nn.Sequential(*layers) for layers in zip(self.convs, self.norms, strict=True))
        x = F.max_pool2d(b(a(x).relu()).relu(), 2)
        y = self.head((c(x) + x).relu())
        return y.square().mean(), y


def bits(program, x, **settings):
    session = program.session(lr=0.01, **settings)
    losses = [session.train_step(x) for _ in range(2)]
    return losses, snapshot(session), session.predict(x).tobytes()


def instructions(program):
    return list(Draft(data=program.image.data.tobytes()).instructions())


@pytest.mark.parametrize(("channels", "size"), [(8, 6), (13, 28), (24, 10), (117, 10)])
def test_batch_norm_gives_the_same_bits_with_and_without_its_loops(channels, size):
    torch.manual_seed(channels)
    model, x = randomised(Normalised(channels)), torch.randn(3, channels, size, size + 2)
    assert_trains_like_torch(model, (x,), any_rows=False)
    program = firmstep.compile(model, (x,))
    without = bits(program, x, backend="scalar")
    assert all(bits(program, x, backend=backend) == without for backend in firmstep.backends())


def test_the_compiler_emits_every_map_that_has_a_loop_of_its_own():
    emitted = [
        [(o.function, o.result, *o.arguments) for o in instruction.operations]
        for instruction in instructions(firmstep.compile(Normalised(8), torch.randn(3, 8, 12, 12)))
    ]
    for *_, operations in shortcuts():
        listed = [
            (getattr(lib, f"FSTEP_FUNCTION_{name}"), result, *(arguments + 2 * arguments[:1])[:3])
            for name, result, *arguments in operations
        ]
        assert listed in emitted, operations


@pytest.mark.parametrize("budget", [None, "3MiB"])
def test_threads_that_share_one_row_change_no_bit(budget):
    torch.manual_seed(0)
    x = torch.randn(4, 40, 29, 22)
    program = firmstep.compile(randomised(Normalised(40)), (x,), budget=budget)
    assert any(i.stage.heavy and i.stage.threaded for i in instructions(program))
    alone = bits(program, x[:1], threads=1)
    assert np.isfinite(alone[0]).all()
    assert all(bits(program, x[:1], threads=threads) == alone for threads in (2, 3, 7))


@pytest.mark.parametrize(("rows", "threads", "shared"), [(16, None, 0), (16, 2, 1), (128, None, 1)])
def test_a_perceptron_trains_on_one_thread_while_its_batch_is_small(rows, threads, shared):
    model = nn.Sequential(nn.Linear(300, 200), nn.ReLU(), nn.Linear(200, 300))
    x = torch.randn(rows, 300)
    program = firmstep.compile(model, (x, x), loss="mse", threads=threads)
    training_ends = program.image.header.routines[lib.FSTEP_EVALUATION].code.offset
    threaded = {i.end <= training_ends for i in instructions(program) if i.stage.threaded}
    assert threaded == ({False, True} if shared else {False})

"""Large steps run on torch's own threads."""

import multiprocessing
import os

import pytest
import torch

from firmstep.torch import SGD, AdamW, _threads
from torch_adapter.twins import assert_same, give_gradients, parameters, snapshot, train

SHAPES = [(701, 503), (11,), (100_003,)]


@pytest.fixture(autouse=True)
def restore_torch_settings():
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)
    torch.set_flush_denormal(False)


@pytest.mark.parametrize("borrow", [True, False])
def test_any_thread_count_gives_the_same_bits(monkeypatch, borrow):
    if not borrow:
        monkeypatch.setattr(_threads, "_openmp", [])
    opt, single = (AdamW(parameters(SHAPES), max_grad_norm=1, threads=t) for t in (None, 1))
    for step, threads in enumerate([2, 1, 3, 5]):
        torch.set_num_threads(threads)
        train(opt, [step])
        train(single, [step])
    assert_same(snapshot(opt), snapshot(single))


def test_starts_no_thread_of_its_own():
    torch.set_num_threads(2)
    torch.ones(1_000_000).sum()
    before = set(os.listdir("/proc/self/task"))
    train(opt := AdamW(parameters(SHAPES)), [0])
    assert set(os.listdir("/proc/self/task")) <= before
    assert opt.last_step.applied


def test_workers_round_as_the_caller_does_and_then_as_before():
    torch.set_num_threads(2)
    weights, tiny = torch.zeros(4_000_000), torch.full((4_000_000,), 1e-39)
    weights.grad = torch.full_like(weights, 1e-20)
    opt = SGD([weights], lr=1e-20)
    torch.set_flush_denormal(True)
    opt.step()
    torch.set_flush_denormal(False)
    assert not weights.numpy().any()
    assert (tiny * 2).numpy().all()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_can_step():
    torch.set_num_threads(2)
    params = parameters(SHAPES)
    opt = AdamW(params)
    train(opt, [0])
    give_gradients(params, 1)
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)

    def step():
        opt.step()
        return params[0].detach().numpy().tobytes()

    child = context.Process(target=lambda: sender.send(step()), daemon=True)
    child.start()
    assert receiver.poll(60)
    assert receiver.recv() == step()
    child.join()

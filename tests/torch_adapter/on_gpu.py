"""The checks that need a GPU, which CI lacks: `pytest tests/torch_adapter/on_gpu.py`."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard

import firmstep
from firmstep.torch import AdamW
from torch_adapter.twins import (
    STATE_DTYPES,
    TiedModel,
    assert_close,
    assert_same,
    parameters,
    params_of,
    tokens,
    train,
)


@pytest.fixture(scope="module")
def nccl_alone():
    torch.cuda.set_device(0)
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def offloaded(kind, **options):
    model = fully_shard(TiedModel(), offload_policy=CPUOffloadPolicy())
    return model, kind(model.named_parameters(), lr=0.01, eps=1e-3, **options)


def run(model, opt, steps, scale=1):
    for step in steps:
        opt.zero_grad()
        (model(tokens(step).cuda()) * scale).backward()
        opt.step()
    return [p.to_local().detach().clone() for p in model.parameters()]


def test_offloading_matches_torch_and_refuses_nan(nccl_alone):
    ours, theirs = offloaded(AdamW), offloaded(torch.optim.AdamW)
    with pytest.raises(firmstep.NonFiniteGradient, match="on rank 0"):
        run(*ours, [0], scale=torch.nan)
    assert_close(run(*ours, range(5)), run(*theirs, range(5)))
    assert_close(
        *([e["exp_avg"].to_local() for e in opt.state.values()] for _, opt in (ours, theirs))
    )


@pytest.mark.parametrize("state_dtype", STATE_DTYPES)
def test_offloading_resumes(nccl_alone, tmp_path, state_dtype):
    first, second = (offloaded(AdamW, state_dtype=state_dtype, max_grad_norm=0.1) for _ in range(2))
    run(*first, range(3))
    dcp.save(dict(zip("mo", get_state_dict(*first), strict=True)), checkpoint_id=tmp_path)
    saved = dict(zip("mo", get_state_dict(*second), strict=True))
    dcp.load(saved, checkpoint_id=tmp_path)
    set_state_dict(*second, model_state_dict=saved["m"], optim_state_dict=saved["o"])
    assert_same(run(*second, range(3, 6)), run(*first, range(3, 6)))


def test_tensors_on_the_gpu_are_refused_by_name(nccl_alone):
    refused = pytest.raises(firmstep.InvalidArgument, match=r"'weight'.*(cuda|CPU memory)")
    for make in (AdamW, lambda named: firmstep.AdamW(dict(named))):
        with refused:
            make(torch.nn.Linear(2, 2).cuda().named_parameters())
    with refused:
        AdamW(fully_shard(torch.nn.Linear(2, 2)).named_parameters())
    with refused:
        firmstep.SGD({"weight": torch.ones(2)}).step({"weight": torch.ones(2).cuda()})
    opt = AdamW((model := torch.nn.Linear(2, 2)).named_parameters())
    model(torch.ones(2)).sum().backward()
    opt.step()
    model.weight.grad.data = model.weight.grad.cuda()
    with refused:
        opt.step()
    model.cuda()
    with refused:
        opt.step()


@pytest.mark.parametrize("state_dtype", STATE_DTYPES)
def test_state_that_was_saved_on_the_gpu_loads(state_dtype):
    train(theirs := torch.optim.AdamW(parameters()), [0])
    saved = copy.deepcopy(theirs.state_dict())
    saved["state"] = {i: {k: t.cuda() for k, t in e.items()} for i, e in saved["state"].items()}
    both = [AdamW(parameters(), state_dtype=state_dtype) for _ in range(2)]
    for opt, state_dict in zip(both, (saved, theirs.state_dict()), strict=True):
        opt.load_state_dict(state_dict)
        train(opt, [1])
    assert_same(*map(params_of, both))

"""One rank of test_distributed.py: runs every scenario, and writes down how each went."""

import copy
import datetime
import functools
import json
import sys
import traceback
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

import firmstep
from firmstep.torch import SGD, AdamW
from torch_adapter.twins import TiedModel, assert_close, assert_same, tokens

RANKS = 2


def ddp(model, kind, **options):
    opt = kind(model.named_parameters(), process_group=dist.group.WORLD, **options)
    return DistributedDataParallel(model), opt


def ddp_without_a_group(model, kind, **options):
    return DistributedDataParallel(model), kind(model.named_parameters(), **options)


def zero(model, kind, **options):
    wrapped = DistributedDataParallel(model)
    return wrapped, ZeroRedundancyOptimizer(
        model.parameters(), kind, parameters_as_bucket_view=True, **options
    )


def fsdp(model, kind, **options):
    fully_shard(model.body)
    return fully_shard(model), kind(model.named_parameters(), **options)


def fsdp_later(model, kind, **options):
    """As accelerate does it."""
    opt = kind(model.parameters(), **options)
    opt.param_groups[0]["params"] = list(fully_shard(model).parameters())
    return model, opt


def whole(model):
    return [p.full_tensor() if isinstance(p, DTensor) else p.clone() for p in model.parameters()]


def inner(opt):
    return getattr(opt, "optim", opt)


def backward(model, opt, step):
    opt.zero_grad()
    model(tokens(step).chunk(RANKS)[dist.get_rank()]).backward()


def train(model, opt, steps):
    for step in steps:
        backward(model, opt, step)
        opt.step()


def alone(kind, steps, max_grad_norm=torch.inf, **settings):
    """The weights that torch's optimizer gives in one process, and the last gradient norm."""
    model = TiedModel()
    opt = kind(model.parameters(), **settings)
    for step in steps:
        opt.zero_grad()
        model(tokens(step)).backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), max_grad_norm)
        opt.step()
    return whole(model), float(norm)


def spoil_on_rank_one(opt, value):
    if dist.get_rank() == 1:
        gradient = inner(opt).param_groups[0]["params"][0].grad
        getattr(gradient, "_local_tensor", gradient).view(-1)[0] = value


def matches_one_process(wrap):
    model, opt = wrap(TiedModel(), AdamW, lr=0.01, eps=1e-3)
    train(model, opt, range(5))
    assert_close(whole(model), alone(torch.optim.AdamW, range(5), lr=0.01, eps=1e-3)[0])


def clips_by_the_global_norm(wrap):
    settings = {"lr": 0.5, "momentum": 0.9, "max_grad_norm": 0.1}
    model, opt = wrap(TiedModel(), SGD, **settings)
    train(model, opt, range(5))
    weights, norm = alone(torch.optim.SGD, range(5), **settings)
    assert_close(whole(model), weights)
    assert inner(opt).last_step.grad_norm == pytest.approx(norm, rel=1e-5)


def bad_numbers_on_one_rank(wrap):
    for nonfinite in ("raise", "skip"):
        model, opt = wrap(TiedModel(), AdamW, lr=0.01, eps=1e-3, nonfinite=nonfinite)
        for step, value in enumerate([torch.nan, 1e30]):
            backward(model, opt, step)
            spoil_on_rank_one(opt, value)
            if nonfinite == "raise":
                with pytest.raises(firmstep.NonFiniteGradient, match="on rank 1: gradient"):
                    opt.step()
            else:
                opt.step()
                assert inner(opt).skipped_steps == step + 1
            train(model, opt, [step])
        assert_close(whole(model), alone(torch.optim.AdamW, range(2), lr=0.01, eps=1e-3)[0])


def no_memory_on_one_rank(wrap):
    budget = "1.7KiB" if dist.get_rank() == 1 else "1MiB"
    model, opt = wrap(TiedModel(), AdamW, budget=budget, defer_state=True, nonfinite="skip")
    before = whole(model), inner(opt).memory
    for step in range(2):
        with pytest.raises(firmstep.MemoryAllocationFailed, match="on rank 1") as refusal:
            train(model, opt, [step])
        assert refusal.value.required > refusal.value.available == 1740
    assert_same((whole(model), inner(opt).memory), before)


def bad_setting_on_one_rank(wrap):
    model, opt = wrap(TiedModel(), AdamW)
    before = whole(model)
    opt.param_groups[0]["lr"] = -1.0 * dist.get_rank()
    with pytest.raises(firmstep.InvalidArgument, match="lr"):
        train(model, opt, [0])
    assert_same(whole(model), before)


def a_refusal_on_one_rank_reserves_nothing_on_any(wrap):
    model, opt = wrap(TiedModel(), SGD)
    train(model, opt, [0])
    used = inner(opt).memory.used
    opt.param_groups[0]["momentum"] = 0.9
    backward(model, opt, 1)
    spoil_on_rank_one(opt, torch.nan)
    with pytest.raises(firmstep.NonFiniteGradient):
        opt.step()
    assert inner(opt).memory.used == used
    train(model, opt, [1])
    assert inner(opt).memory.used > used


def backward_stepping_is_refused(wrap):
    model, opt = wrap(TiedModel(), AdamW)
    with pytest.raises(firmstep.InvalidState, match="ranks"):
        inner(opt).backward_and_step_per_tensor(model(tokens(0)))


def construction_fails_on_every_rank():
    for wrap in (ddp, zero, fsdp):
        with pytest.raises(firmstep.MemoryAllocationFailed):
            wrap(TiedModel(), AdamW, budget="2KiB" if dist.get_rank() else "1MiB")


def the_budget_is_per_process():
    need = firmstep.plan(TiedModel().named_parameters()).nbytes
    for wrap in (zero, fsdp):
        train(*wrap(TiedModel(), AdamW, budget=need * 3 // 4), [0])


def zero_with_an_empty_rank():
    layer = torch.nn.Linear(2, 1, bias=False).requires_grad_()
    torch.nn.init.ones_(layer.weight)
    opt = ZeroRedundancyOptimizer(layer.parameters(), SGD, lr=1.0, max_grad_norm=1.0)
    layer(torch.tensor([3.0, 4.0])).backward()
    opt.step()
    assert_close(layer.weight, torch.tensor([[0.4, 0.2]]))


def zero_resumes():
    for state_dtype in ("float32", "int8"):
        model, opt = zero(TiedModel(), AdamW, state_dtype=state_dtype)
        train(model, opt, range(3))
        opt.consolidate_state_dict()
        saved = [opt.state_dict() if dist.get_rank() == 0 else None]
        dist.broadcast_object_list(saved)
        other, resumed = zero(TiedModel(), AdamW, state_dtype=state_dtype)
        other.load_state_dict(model.state_dict())
        resumed.load_state_dict(copy.deepcopy(saved[0]))
        train(model, opt, range(3, 6))
        train(other, resumed, range(3, 6))
        assert_same(whole(other), whole(model))


def fsdp_resumes():
    for state_dtype in ("float32", "bfloat16", "int8"):
        folder = Path(sys.argv[2], state_dtype)
        model, opt = fsdp(TiedModel(), AdamW, state_dtype=state_dtype)
        train(model, opt, range(3))
        dcp.save(dict(zip("mo", get_state_dict(model, opt), strict=True)), checkpoint_id=folder)
        other, resumed = fsdp(TiedModel(), AdamW, state_dtype=state_dtype)
        saved = dict(zip("mo", get_state_dict(other, resumed), strict=True))
        dcp.load(saved, checkpoint_id=folder)
        set_state_dict(other, resumed, model_state_dict=saved["m"], optim_state_dict=saved["o"])
        train(model, opt, range(3, 6))
        train(other, resumed, range(3, 6))
        assert_same(whole(other), whole(model))


def fsdp_counts_an_unsharded_parameter_once():
    extra = torch.nn.Parameter(torch.zeros(2))
    model = fully_shard(TiedModel())
    opt = SGD([*model.parameters(), extra])
    backward(model, opt, 0)
    extra.grad = torch.tensor([3.0, 4.0])
    opt.step()
    norm = alone(torch.optim.SGD, [0])[1]
    assert opt.last_step.grad_norm == pytest.approx((norm**2 + 25) ** 0.5, rel=1e-5)


def fsdp_after_a_step():
    model = TiedModel()
    opt = SGD(model.parameters())
    opt.step()
    opt.param_groups[0]["params"] = list(fully_shard(model).parameters())
    train(model, opt, [0])
    assert opt.last_step.grad_norm == pytest.approx(alone(torch.optim.SGD, [0])[1], rel=1e-5)


def fsdp_with_an_empty_shard():
    def run(wrap, state_dtype):
        torch.manual_seed(0)
        model = wrap(torch.nn.Linear(4, 1))
        opt = AdamW(model.parameters(), lr=0.1, state_dtype=state_dtype, max_grad_norm=0.5)
        for step in range(3):
            opt.zero_grad()
            model(torch.arange(4.0) + step).sum().backward()
            opt.step()
            opt.load_state_dict(copy.deepcopy(opt.state_dict()))
        return whole(model)

    for state_dtype in ("float32", "int8"):
        assert_close(run(fully_shard, state_dtype), run(lambda model: model, state_dtype))


def uneven_inputs():
    results = []
    for kind in (SGD, torch.optim.SGD):
        model, opt = ddp_without_a_group(TiedModel(), kind, lr=0.1, momentum=0.9)
        with model.join():
            train(model, opt, range(2 + 2 * dist.get_rank()))
        results.append(whole(model))
    assert_close(*results)


def ddp_needs_no_group():
    matches_one_process(ddp_without_a_group)
    clips_by_the_global_norm(ddp_without_a_group)
    backward_stepping_is_refused(ddp_without_a_group)
    model, opt = ddp_without_a_group(TiedModel(), AdamW)
    before = whole(model)
    (model(tokens(0)) * (torch.nan if dist.get_rank() else 1)).backward()
    with pytest.raises(firmstep.NonFiniteGradient):
        opt.step()
    assert_same(whole(model), before)


def a_group_of_one_steps_during_backward():
    own, _ = dist.new_subgroups(1)
    opt = AdamW((model := TiedModel()).parameters(), process_group=own)
    opt.backward_and_step_per_tensor(model(tokens(0)))
    assert_close(whole(model), alone(torch.optim.AdamW, [0])[0])
    assert_same(copy.deepcopy(opt).state_dict()["state"], opt.state_dict()["state"])


def fsdp_with_a_group_as_well():
    clips_by_the_global_norm(functools.partial(fsdp, process_group=dist.group.WORLD))


def a_group_that_cannot_send_from_the_cpu():
    """As with NCCL alone. The meta device stands in for its GPU."""
    model, opt = fsdp(TiedModel(), AdamW)
    backward(model, opt, 0)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(LookupError, match="meta"):
        patch.setattr(dist, "get_backend_config", lambda group: "meta:nccl")
        patch.setattr(dist, "all_gather", lambda parts, rows, group: {}[rows.device.type])
        opt.step()


def fsdp_refuses_to_lose_int8_state():
    model, opt = fsdp(TiedModel(), SGD, momentum=0.9, state_dtype="int8")
    train(model, opt, [0])
    with pytest.raises(RuntimeError, match="inference tensor"):
        opt.state[model.head.weight]["momentum_buffer"].zero_()
    options = StateDictOptions(flatten_optimizer_state_dict=True)
    weights, state = get_state_dict(model, opt, options=options)
    with pytest.raises(firmstep.InvalidArgument, match="no tensor under"):
        set_state_dict(
            model, opt, model_state_dict=weights, optim_state_dict=state, options=options
        )


def fsdp_checkpoints_convert_int8():
    for source, target in (("int8", "float32"), ("bfloat16", "int8")):
        folder = Path(sys.argv[2], f"{source}-{target}")
        first, second = (fsdp(TiedModel(), AdamW, state_dtype=d) for d in (source, target))
        train(*first, range(3))
        dcp.save({"o": get_state_dict(*first)[1]}, checkpoint_id=folder)
        weights, state = get_state_dict(*second)
        dcp.load(saved := {"o": state}, checkpoint_id=folder)
        set_state_dict(*second, model_state_dict=weights, optim_state_dict=saved["o"])
        expected, got = (
            opt.state[model.head.weight]["exp_avg_sq"].to_local().float()
            for model, opt in (first, second)
        )
        torch.testing.assert_close(got, expected, rtol=0.25 * (target == "int8"), atol=0)


def zero_with_a_schedule_and_another_budget():
    schedule = firmstep.CosineSchedule(warmup_steps=2, total_steps=9)
    model, opt = zero(TiedModel(), AdamW, lr=0.1, schedule=schedule, budget="1MiB")
    train(model, opt, range(3))
    opt.consolidate_state_dict()
    dist.broadcast_object_list(saved := [opt.state_dict() if dist.get_rank() == 0 else None])
    model, opt = zero(TiedModel(), AdamW, lr=0.1, schedule=schedule, budget="2MiB")
    opt.load_state_dict(saved[0])
    train(model, opt, range(2))
    assert opt.param_groups[0]["lr"] == schedule.lr_at(5, 0.1)
    with pytest.raises(firmstep.InvalidArgument, match="budget belongs"):
        ZeroRedundancyOptimizer([{"params": model.parameters(), "budget": 9}], AdamW)


def an_optimizer_on_one_rank_stays_alone():
    wrapped, _ = ddp(TiedModel(), AdamW)
    if dist.get_rank() == 0:
        model = TiedModel()
        opt = AdamW(model.parameters())
        train(model, opt, [0])
        assert opt.last_step.applied
    assert wrapped(tokens(0)) > 0


SCENARIOS = {
    f"{scenario.__name__}-{wrap.__name__}": functools.partial(scenario, wrap)
    for wrap in (ddp, zero, fsdp, fsdp_later)
    for scenario in (
        *(matches_one_process, clips_by_the_global_norm, bad_numbers_on_one_rank),
        *(no_memory_on_one_rank, bad_setting_on_one_rank, backward_stepping_is_refused),
        a_refusal_on_one_rank_reserves_nothing_on_any,
    )
} | {
    scenario.__name__: scenario
    for scenario in (
        *(construction_fails_on_every_rank, the_budget_is_per_process, zero_with_an_empty_rank),
        *(zero_resumes, fsdp_resumes, fsdp_counts_an_unsharded_parameter_once, uneven_inputs),
        *(fsdp_after_a_step, fsdp_with_an_empty_shard, an_optimizer_on_one_rank_stays_alone),
        *(ddp_needs_no_group, a_group_of_one_steps_during_backward, fsdp_with_a_group_as_well),
        *(a_group_that_cannot_send_from_the_cpu, fsdp_refuses_to_lose_int8_state),
        *(zero_with_a_schedule_and_another_budget, fsdp_checkpoints_convert_int8),
    )
}


def main(rank, folder):
    store = dist.FileStore(str(folder / "store"), RANKS)
    patience = datetime.timedelta(seconds=60)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=RANKS, timeout=patience)
    outcomes = {}
    for name, scenario in SCENARIOS.items():
        try:
            scenario()
            outcomes[name] = "passed"
        except (Exception, pytest.fail.Exception):
            outcomes[name] = traceback.format_exc()
        (folder / f"{rank}.json").write_text(json.dumps(outcomes))
        dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]))

"""Pickles and state dicts that version 0.1.0 wrote still open.

To store another version's, run this file with that version and the name of a new file.
"""

import io
import pickle
import sys
from pathlib import Path

import pytest
import torch

import firmstep
from torch_adapter.twins import KINDS, STATE_DTYPES, assert_close, assert_same, params_of, train

SCHEDULE = firmstep.CosineSchedule(warmup_steps=2, total_steps=9)
CASES = [(*kind, dtype) for kind in KINDS for dtype in STATE_DTYPES]
FILES = sorted(Path(__file__).with_name("stored").glob("*.pt"))


def make(kind, settings, state_dtype):
    params = [torch.nn.Parameter(torch.linspace(-1, 1, size)) for size in (40, 3)]
    groups = [{"params": params[:1], "schedule": SCHEDULE}, {"params": params[1:], "lr": 0.02}]
    options = {"state_dtype": state_dtype, "budget": "8KiB", "max_grad_norm": 100.0}
    return getattr(firmstep.torch, kind)(groups, lr=0.1, **settings, **options)


def write(path):
    stored = {}
    for kind, settings, state_dtype in CASES:
        train(opt := make(kind, settings, state_dtype), range(4))
        stored[kind, state_dtype] = pickle.dumps(opt), opt.state_dict()
        stored[kind, state_dtype, "values"] = opt.state_dict(state_dtype="float32")
    opt.param_groups[1]["weight_decay"] = 1e3
    stored["diverging"] = pickle.dumps(opt), opt.state_dict()
    torch.save(stored, file := io.BytesIO())
    Path(path).write_bytes(file.getvalue())


@pytest.mark.parametrize("file", FILES, ids=lambda file: file.stem)
@pytest.mark.parametrize(("kind", "settings", "state_dtype"), CASES)
def test_they_open_whole_and_go_on(file, kind, settings, state_dtype):
    stored = torch.load(file, weights_only=True)
    (pickled, state_dict), values = stored[kind, state_dtype], stored[kind, state_dtype, "values"]
    unpickled, loaded = pickle.loads(pickled), make(kind, settings, state_dtype)
    loaded.load_state_dict(state_dict)
    for p, q in zip(params_of(loaded), params_of(unpickled), strict=True):
        p.data.copy_(q)
    assert (unpickled.state_dtype, unpickled.max_grad_norm) == (state_dtype, 100.0)
    assert unpickled.memory == loaded.memory

    reference = getattr(torch.optim, kind)(pickle.loads(pickled).param_groups)
    reference.load_state_dict(values)
    for opt in (unpickled, loaded):
        got = opt.state_dict(state_dtype="float32")
        assert got["param_groups"] == values["param_groups"]
        assert_same(got["state"], values["state"])
        train(opt, [4])
        assert opt.param_groups[0]["lr"] == SCHEDULE.lr_at(5, 0.1)
    train(reference, [4])
    assert_same(params_of(unpickled), params_of(loaded))
    assert_close(params_of(loaded), params_of(reference))


@pytest.mark.parametrize("file", FILES, ids=lambda file: file.stem)
def test_a_decay_that_is_now_refused_opens_and_can_be_lowered(file):
    pickled, state_dict = torch.load(file, weights_only=True)["diverging"]
    (loaded := make(*CASES[-1])).load_state_dict(state_dict)
    for opt in (pickle.loads(pickled), loaded):
        with pytest.raises(firmstep.InvalidArgument, match="weight_decay"):
            train(opt, [4])
        opt.param_groups[1]["weight_decay"] = 0.1
        train(opt, [4])
        assert opt.last_step.applied


if __name__ == "__main__":
    write(sys.argv[1])

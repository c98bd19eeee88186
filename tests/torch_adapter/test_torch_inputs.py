"""The options and errors with which torch tests its own Adam, AdamW and SGD."""

import pytest
import torch
from safetensors.torch import load_file
from torch.testing._internal import common_optimizers

import firmstep.torch
from torch_adapter.twins import Twins, parameters, train

INFOS = [i for i in common_optimizers.optim_db if i.optim_cls.__name__ in ("Adam", "AdamW", "SGD")]
with_flags = common_optimizers._get_optim_inputs_including_global_cliquey_kwargs
OPTIONS = [(i.name, case) for i in INFOS for case in with_flags("cpu", torch.float32, i)]
GPU_OPTIONS = common_optimizers.optim_inputs_func_adam("cuda")
ERRORS = [(i.name, e) for i in INFOS for e in i.optim_error_inputs_func("cpu", torch.float32)]

# The deliberate differences, which docs/pytorch.md lists.
ACCEPTED = ("is not supported for capturable=False", "either both floats or both Tensors")
REWORDED = {
    "Invalid beta parameter at index 0: 1.0": "betas must",
    "Invalid weight_decay value: -1": "weight_decay must",
    "Invalid momentum value: -0.5": "momentum must",
}


@pytest.mark.parametrize(("kind", "case"), OPTIONS)
def test_option(kind, case):
    if case.kwargs["differentiable"]:
        with pytest.raises(firmstep.InvalidArgument, match="differentiable"):
            Twins(kind, **case.kwargs)
    else:
        Twins(kind, **case.kwargs).train(10)


@pytest.mark.parametrize("case", [case for case in GPU_OPTIONS if "capturable" in case.kwargs])
def test_capturable_has_no_effect(case):
    settings = {key: value for key, value in case.kwargs.items() if key != "capturable"}
    Twins(options={"capturable": True}, **settings).train(10)


@pytest.mark.parametrize(("kind", "error"), ERRORS)
def test_error(kind, error):
    case, pattern = error.optimizer_error_input, error.error_regex

    def make():
        params = parameters() if case.params is None else case.params
        return getattr(firmstep.torch, kind)(params, **case.kwargs)

    if any(text in pattern for text in ACCEPTED):
        train(opt := make(), [0])
        assert opt.last_step.applied
    elif error.error_type is UserWarning:
        with pytest.warns(UserWarning, match=pattern), pytest.raises(ValueError, match="tied"):
            make()
    else:
        with pytest.raises(error.error_type, match=REWORDED.get(pattern, pattern)):
            make()


def test_a_frozen_bfloat16_tensor_is_saved_and_filled_in_place(tmp_path):
    base = torch.arange(6, dtype=torch.bfloat16).reshape(2, 3).T
    opt, before = firmstep.SGD([torch.ones(1)], frozen={"base": base}), base.clone()
    opt.save(tmp_path / "c")
    assert torch.equal(load_file(tmp_path / "c")["base"], before)
    base.zero_()
    opt.load(tmp_path / "c")
    assert torch.equal(base, before)

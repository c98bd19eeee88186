"""Hugging Face's Trainer, on a tiny GPT-2 with random weights."""

import pytest
import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

import firmstep
from firmstep.torch import AdamW
from support.pages import sample
from torch_adapter.twins import assert_same


def tiny_model():
    torch.manual_seed(0)
    shape = {"vocab_size": 50, "n_positions": 8, "n_embd": 16, "n_layer": 1, "n_head": 2}
    return GPT2LMHeadModel(GPT2Config(**shape, bos_token_id=0, eos_token_id=0))


def run(folder, kind, resume=None, model=None, **options):
    model = model or tiny_model()
    texts = [{"input_ids": row, "labels": row} for row in torch.randint(50, (32, 8))]
    arguments = TrainingArguments(
        folder,
        max_steps=6,
        save_steps=3,
        warmup_steps=2,
        weight_decay=0.1,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        use_cpu=True,
        report_to="none",
        disable_tqdm=True,
    )
    optimizer = kind, {"lr": 0.01, "eps": 1e-4, **options}
    trainer = Trainer(model, arguments, train_dataset=texts, optimizer_cls_and_kwargs=optimizer)
    trainer.train(resume_from_checkpoint=resume and str(resume / "checkpoint-3"))
    return list(model.parameters())


def test_matches_torch_and_swaps_checkpoints_with_it(tmp_path):
    expected = run(tmp_path / "torch", torch.optim.AdamW)
    for weights in (
        run(tmp_path / "ours", AdamW, budget="1MiB"),
        run(tmp_path / "a", AdamW, resume=tmp_path / "torch"),
        run(tmp_path / "b", torch.optim.AdamW, resume=tmp_path / "ours"),
    ):
        torch.testing.assert_close(weights, expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("state_dtype", ["float32", "int8"])
def test_resume_gives_the_same_bits(tmp_path, state_dtype):
    straight = run(tmp_path / "first", AdamW, state_dtype=state_dtype)
    resumed = run(tmp_path / "second", AdamW, resume=tmp_path / "first", state_dtype=state_dtype)
    assert_same(resumed, straight)


def test_the_manuals_recipe_uses_the_arguments(tmp_path):
    exec(sample("pytorch.md", "def make_trainer("), names := {"firmstep": firmstep})
    settings = {
        "learning_rate": 2e-3,
        "adam_beta2": 0.95,
        "adam_epsilon": 1e-5,
        "weight_decay": 0.2,
    }
    arguments = TrainingArguments(tmp_path, use_cpu=True, report_to="none", **settings)
    opt = names["make_trainer"](tiny_model(), arguments, []).create_optimizer()
    group = opt.param_groups[0]
    assert isinstance(opt, AdamW)
    assert [group["lr"], group["betas"][1], group["eps"], group["weight_decay"]] == [
        *settings.values()
    ]


def test_errors_name_the_remedy(tmp_path):
    with pytest.raises(firmstep.InvalidArgument, match=r"dtype=torch\.float32"):
        run(tmp_path, AdamW, model=tiny_model().bfloat16())
    (model := tiny_model()).lm_head.weight.register_hook(lambda gradient: gradient * torch.nan)
    with pytest.raises(firmstep.NonFiniteGradient, match='nonfinite="skip"'):
        run(tmp_path, AdamW, model=model)

"""Hugging Face's Trainer, on a tiny GPT-2 with random weights."""

import pytest
import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

from firmstep.torch import AdamW
from torch_adapter.twins import assert_same


def run(folder, kind, resume=None, **options):
    torch.manual_seed(0)
    shape = {"vocab_size": 50, "n_positions": 8, "n_embd": 16, "n_layer": 1, "n_head": 2}
    model = GPT2LMHeadModel(GPT2Config(**shape, bos_token_id=0, eos_token_id=0))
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

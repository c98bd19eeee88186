"""The SmolLM2 example's three scripts, on a tiny model of the same architecture."""

import re
import runpy
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers

import firmstep
from support.pages import ROOT

EXAMPLE = ROOT / "examples/smollm"
BUDGET = 256 << 10
WITHOUT_TORCH = (
    "import runpy, sys; sys.modules['torch'] = None; runpy.run_path(sys.argv[1], None, '__main__')"
)


def save_tiny_model(folder):
    tokenizer = transformers.ByT5Tokenizer()  # its tokens are bytes, so it needs no files
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=48,
        intermediate_size=128,
        num_hidden_layers=3,
        num_attention_heads=6,
        num_key_value_heads=2,
        tie_word_embeddings=True,
        initializer_range=0.2,
    )
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).bfloat16().save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def test_an_adapter_trains_without_torch_as_it_does_in_torch(tmp_path, monkeypatch, capsys):
    def run(script, *arguments):
        monkeypatch.setattr(sys, "argv", [script, *arguments])
        runpy.run_path(str(EXAMPLE / script), run_name="__main__")
        return capsys.readouterr().out

    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(EXAMPLE)
    save_tiny_model("tiny")
    run("prepare.py", "--model=tiny", "--tokens=32", f"--budget={BUDGET}")
    assert firmstep.load_program("smollm.fprog").plan.nbytes <= BUDGET

    command = sys.executable, "-c", WITHOUT_TORCH, EXAMPLE / "train.py"
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    before, after = map(float, re.search(r"([\d.]+) before, ([\d.]+) after", output).groups())
    assert output.count("step") == 20
    assert after < before - 0.01

    assert float(run("check.py").split()[-1]) < 1e-4

    losses = dict(np.load("losses.npz"))
    np.savez("losses.npz", **losses | {"held_out": before})
    with pytest.raises(SystemExit, match="more than"):
        run("check.py")

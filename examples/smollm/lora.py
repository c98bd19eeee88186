"""The model and the text, for the two scripts that have torch."""

from pydoc_data.topics import topics

import numpy as np
import peft
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def base_model(name: str) -> torch.nn.Module:
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, use_cache=False)


def with_adapter(model: torch.nn.Module) -> peft.PeftModel:
    torch.manual_seed(0)
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=8, target_modules=["q_proj", "v_proj"])
    return peft.get_peft_model(model, config).train()


def passages(name: str, count: int, tokens: int) -> np.ndarray:
    """Batches of one passage each, from the text behind Python's help(). No two overlap."""
    text = " ".join(" ".join(dict.fromkeys(topics.values())).split())
    ids = np.array(AutoTokenizer.from_pretrained(name)(text, verbose=False).input_ids)
    every = ids[: len(ids) - len(ids) % tokens].reshape(-1, 1, tokens)
    if count > len(every):
        raise SystemExit(f"the text has only {len(every)} passages of {tokens} tokens")
    return np.random.default_rng(0).permutation(every)[:count]

"""Hugging Face models compile as they come, with padding masks and with peft's LoRA."""

import peft
import pytest
import torch
import transformers

import firmstep
from engine.compare import assert_trains_like_torch, randomised

KEYWORDS = ["input_ids", "attention_mask", "labels"]
WORDS = 23


def llama(**options):
    """The architecture of SmolLM2, with its grouped heads and its tied embedding."""
    config = transformers.LlamaConfig(
        vocab_size=WORDS,
        hidden_size=24,
        intermediate_size=20,
        num_hidden_layers=2,
        num_attention_heads=6,
        num_key_value_heads=2,
        tie_word_embeddings=True,
        pad_token_id=2,
        **options,
    )
    return transformers.LlamaForCausalLM(config)


def gpt2(**options):
    config = transformers.GPT2Config(
        vocab_size=WORDS, n_positions=16, n_embd=12, n_layer=2, n_head=3, **options
    )
    return transformers.GPT2LMHeadModel(config)


def distilbert(**options):
    config = transformers.DistilBertConfig(
        vocab_size=WORDS, dim=12, n_layers=2, n_heads=3, hidden_dim=10, num_labels=3, **options
    )
    return transformers.DistilBertForSequenceClassification(config)


def batch_for(model):
    ids = torch.randint(WORDS, (5, 7))
    mask = (torch.arange(7) < torch.tensor([7, 3, 5, 2, 6])[:, None]).long()
    is_classifier = model.config.model_type == "distilbert"
    return ids, mask, torch.randint(3, (5,)) if is_classifier else ids.masked_fill(mask == 0, -100)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("make", [llama, gpt2, distilbert])
def test_every_weight_with_a_mask_that_the_example_lacks(make, attention):
    model = randomised(make(attn_implementation=attention)).eval()
    ids, mask, labels = batch = batch_for(model)
    example = ids, torch.ones_like(mask), labels
    assert_trains_like_torch(model, batch, example=example, keywords=KEYWORDS)


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize(
    ("make", "task"), [(llama, "CAUSAL_LM"), (gpt2, "CAUSAL_LM"), (distilbert, "SEQ_CLS")]
)
def test_lora(make, task):
    config = peft.LoraConfig(task_type=task, r=2, target_modules="all-linear")
    model = randomised(peft.get_peft_model(make(), config)).eval()
    assert_trains_like_torch(model, batch_for(model), keywords=KEYWORDS)


def test_padding_on_the_left_leaves_rows_with_nothing_to_attend_to():
    model = randomised(llama())
    assert_trains_like_torch(model, [x.flip(1) for x in batch_for(model)], keywords=KEYWORDS)


def test_gradient_checkpointing_and_no_mask():
    model = randomised(llama())
    model.gradient_checkpointing_enable()
    assert_trains_like_torch(model, batch_for(model)[::2], keywords=KEYWORDS[::2])


def test_a_long_sequences_loss_is_sliced_without_recomputing():
    words, tokens = 16000, 1024
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=words, num_hidden_layers=1, **sizes)
    model = transformers.LlamaForCausalLM(config)
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", r=2)).eval()
    ids = torch.randint(words, (1, tokens))
    logits = 4 * tokens * words
    program = firmstep.compile(model, {"input_ids": ids, "labels": ids}, budget=logits)
    assert program.image.notes["plan"]["extra work"] < 0.01

"""Fine-tunes distilgpt2 on Python's language reference, with firmstep and with torch's AdamW.

Needs torch and transformers, and downloads the model (350 MB).
"""

import argparse
import time
from collections.abc import Callable
from functools import partial
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import firmstep.torch

MODEL = "distilbert/distilgpt2"
TOKENS = 64


def load_batches(steps: int) -> torch.Tensor:
    """Random passages of the text behind Python's help()."""
    text = " ".join(" ".join(topics.values()).split())
    ids = torch.tensor(AutoTokenizer.from_pretrained(MODEL)(text, verbose=False).input_ids)
    torch.manual_seed(0)
    return ids[torch.randint(len(ids) - TOKENS, (steps, 1, 1)) + torch.arange(TOKENS)]


def fine_tune(make_optimizer: Callable, batches: torch.Tensor) -> list[float]:
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).train()
    optimizer = make_optimizer(model.named_parameters(), lr=5e-5)
    torch.manual_seed(0)  # the same dropout in both runs
    losses, stepping = [], 0.0
    for batch in batches:
        optimizer.zero_grad()
        loss = model(batch, labels=batch).loss
        loss.backward()
        start = time.perf_counter()
        optimizer.step()
        stepping += time.perf_counter() - start
        losses.append(loss.item())
    if isinstance(optimizer, firmstep.torch.AdamW):
        print(f"firmstep: {stepping:.1f} s in step(), using {optimizer.memory}")
    else:
        print(f"torch: {stepping:.1f} s in step()")
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--budget", default="640MiB", help="170MiB is enough for int8 state")
    parser.add_argument("--state-dtype", default="float32", help="float32, bfloat16 or int8")
    args = parser.parse_args()

    batches = load_batches(args.steps)
    budgeted = partial(firmstep.torch.AdamW, budget=args.budget, state_dtype=args.state_dtype)
    try:
        ours = fine_tune(budgeted, batches)
    except firmstep.Error as error:
        parser.error(str(error))
    theirs = fine_tune(torch.optim.AdamW, batches)

    print("step  firmstep     torch")
    for step, (loss, reference) in enumerate(zip(ours, theirs, strict=True), 1):
        print(f"{step:4}  {loss:8.5f}  {reference:8.5f}")
    gap = torch.dist(torch.tensor(ours), torch.tensor(theirs), p=torch.inf)
    print(f"largest difference in loss: {gap:.1e}")


if __name__ == "__main__":
    main()

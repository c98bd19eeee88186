"""Repeats train.py's steps in torch, and saves its adapter for peft, as the folder `adapter`."""

import sys

import numpy as np
import peft
import torch
from lora import base_model, with_adapter
from train import LEARNING_RATE

import firmstep

TOLERANCE = 1e-3


def train_in_torch(model: peft.PeftModel, batches: np.ndarray) -> list[float]:
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer, losses = torch.optim.AdamW(trained, LEARNING_RATE), []
    for ids in torch.from_numpy(batches):
        optimizer.zero_grad()
        loss = model(input_ids=ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def main() -> None:
    text, ours = np.load("text.npz"), np.load("losses.npz")
    name, held_out = str(text["model"]), torch.from_numpy(text["held_out"])
    session = firmstep.load_program("smollm.fprog").session()
    model = with_adapter(base_model(name))

    session.module.copy_to(model)  # the same first weights
    theirs = train_in_torch(model, text["training"])
    print("step  firmstep     torch")
    for step, (loss, reference) in enumerate(zip(ours["training"], theirs, strict=True), 1):
        print(f"{step:4}  {loss:8.5f}  {reference:8.5f}")

    session.optimizer.load("adapter.fstep")
    session.module.copy_to(model)
    model.save_pretrained("adapter")
    model = peft.PeftModel.from_pretrained(base_model(name), "adapter")
    in_peft = model(input_ids=held_out, labels=held_out).loss.item()
    print(f"held-out loss {ours['held_out']:.5f} in firmstep, {in_peft:.5f} with peft")

    gap = np.abs([*ours["training"] - theirs, ours["held_out"] - in_peft]).max()
    print(f"largest difference in loss: {gap:.1e}")
    if not gap <= TOLERANCE:
        sys.exit(f"that is more than {TOLERANCE}")


if __name__ == "__main__":
    main()

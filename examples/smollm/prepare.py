"""Compiles SmolLM2 and a LoRA adapter to fit a budget, and turns some text into tokens.

Needs torch, transformers and peft, and downloads the model (270 MB). It writes smollm.fprog and
text.npz into the current folder. Run train.py there next, and then check.py.
"""

import argparse

import numpy as np
from lora import MODEL, base_model, passages, with_adapter

import firmstep


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL, help="a name on the hub, or a folder")
    parser.add_argument("--tokens", type=int, default=256)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--budget", default="48MiB")
    args = parser.parse_args()

    text = passages(args.model, args.steps + 1, args.tokens)
    model = with_adapter(base_model(args.model))
    example = {"input_ids": text[0], "labels": text[0]}
    try:
        program = firmstep.compile(model, example, budget=args.budget)
    except firmstep.Error as error:
        parser.error(str(error))
    print(program.plan)
    program.save("smollm.fprog")
    np.savez("text.npz", model=args.model, held_out=text[0], training=text[1:])


if __name__ == "__main__":
    main()

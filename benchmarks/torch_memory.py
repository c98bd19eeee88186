"""Peak memory of full float32 fine-tuning: int8 state and stepping during backward, against
fused torch AdamW. Each run is a process of its own. Downloads the models."""

import argparse
import json
import resource
import statistics
import subprocess
import sys
import time
from pydoc_data.topics import topics

import torch
from harness import print_table
from transformers import AutoTokenizer, GPT2LMHeadModel, LlamaForCausalLM

from firmstep.torch import AdamW

MODELS = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": LlamaForCausalLM,
    "distilbert/distilgpt2": GPT2LMHeadModel,
}
TARGETS = dict(zip(MODELS, (0.5, 0.65), strict=True))
TOKENS, HELD_OUT = 32, 16


def peak_mib() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024  # Linux counts KiB


def fine_tune(name: str, contender: str, steps: int) -> dict[str, float]:
    torch.optim.AdamW([torch.zeros(1)])  # imports what any optimizer needs
    imports = peak_mib()
    torch.set_num_threads(2)
    text = " ".join(topics["execmodel"].split() + topics["specialnames"].split())
    count = (steps + HELD_OUT) * TOKENS
    ids = AutoTokenizer.from_pretrained(name)(text, truncation=True, max_length=count).input_ids
    torch.manual_seed(0)
    batches = torch.tensor(ids).view(-1, 1, TOKENS)[torch.randperm(steps + HELD_OUT)]
    model = MODELS[name].from_pretrained(name, dtype=torch.float32).train()
    if contender == "fused":
        optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5, fused=True)
    else:
        optimizer = AdamW(model.parameters(), lr=5e-5, state_dtype="int8")
    seconds = []
    for batch in batches[:steps]:
        start = time.perf_counter()
        loss = model(batch, labels=batch).loss
        if contender == "fused":
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        else:
            optimizer.backward_and_step_per_tensor(loss)
        seconds.append(time.perf_counter() - start)
    peak = peak_mib() - imports
    with torch.no_grad():
        losses = [model.eval()(batch, labels=batch).loss.item() for batch in batches[steps:]]
    return {"peak": peak, "loss": statistics.mean(losses), "seconds": statistics.median(seconds)}


def in_own_process(name: str, contender: str, steps: int) -> dict[str, float]:
    command = [sys.executable, __file__, "--models", name, f"--steps={steps}", "--only", contender]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=list(TARGETS), default=list(TARGETS))
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--only", choices=["fused", "firmstep"], help="run one, and print JSON")
    args = parser.parse_args()
    if args.only:
        print(json.dumps(fine_tune(args.models[0], args.only, args.steps)))
        return
    rows = []
    for name in args.models:
        fused, ours = (in_own_process(name, who, args.steps) for who in ("fused", "firmstep"))
        share = ours["peak"] / fused["peak"]
        rows.append(
            [
                name,
                f"{fused['peak']:,.0f} / {ours['peak']:,.0f} MiB",
                f"{share:.3f} ({TARGETS[name]}{'' if share <= TARGETS[name] else ' MISSED'})",
                f"{fused['loss']:.4f} / {ours['loss']:.4f}",
                f"{fused['seconds'] * 1e3:.0f} / {ours['seconds'] * 1e3:.0f} ms",
            ]
        )
    header = ["model", "peak, less imports", "ratio (target)", "held-out loss", "iteration"]
    print_table(f"Fused AdamW / firmstep, {args.steps} steps of {TOKENS} tokens", header, rows)


if __name__ == "__main__":
    main()

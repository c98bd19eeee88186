"""Times firmstep.torch's construction and state dicts against torch's fused AdamW.

torch's load_state_dict only keeps a reference to the tensors that it is given, and ours checks and
copies them. So ours is also set against torch's with a deepcopy, and both are timed from a file.
"""

import copy
import io
from collections.abc import Callable
from typing import Any

import torch
from harness import UNTUNED, WORKLOADS, Shapes, duration, print_table, race, ratio

import firmstep.torch

MODELS: dict[str, Shapes] = {
    "odd-gru": UNTUNED["odd-gru"],
    "1,000 small tensors": [(17, 9)] * 1000,
    "resnet-18": WORKLOADS["resnet-18"],
}


def jobs(kind: Any, params: list[torch.Tensor]) -> dict[str, Callable[[], object]]:
    def start() -> Any:  # torch makes its state in the first step
        optimizer = kind(params, fused=True)
        optimizer.step()
        return optimizer

    optimizer, file = start(), io.BytesIO()
    saved, load = copy.deepcopy(optimizer.state_dict()), optimizer.load_state_dict
    torch.save(saved, file)
    copies = kind is firmstep.torch.AdamW

    def load_file() -> None:
        file.seek(0)
        load(torch.load(file))

    return {
        "construct and step": start,
        "state_dict": optimizer.state_dict,
        "load_state_dict": lambda: load(saved),
        "load_state_dict, into a copy": lambda: load(saved if copies else copy.deepcopy(saved)),
        "torch.load, load_state_dict": load_file,
    }


def main() -> None:
    torch.set_num_threads(2)
    rows: dict[str, list[str]] = {}
    for shapes in MODELS.values():
        params = [torch.randn(shape, requires_grad=True) for shape in shapes]
        for param in params:
            param.grad = torch.randn_like(param)
        theirs, ours = jobs(torch.optim.AdamW, params), jobs(firmstep.torch.AdamW, params)
        for job in ours:
            times = race({"theirs": theirs[job], "ours": ours[job]}, rounds=3)
            cell = f"{duration(times['ours'])}, {ratio(times['theirs'], times['ours'])}"
            rows.setdefault(job, [job]).append(cell)
    title = "firmstep.torch: our time, and times faster than fused torch"
    print_table(title, ["job", *MODELS], list(rows.values()))


if __name__ == "__main__":
    main()

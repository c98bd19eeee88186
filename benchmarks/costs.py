"""What a training step costs in arithmetic and in torch's memory, and what the machine can do."""

import math
import subprocess
import tempfile
from pathlib import Path

import torch
from models import workload
from peers import torch_step
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.profiler import ProfilerActivity, profile
from torch.utils.flop_counter import FlopCounterMode

_VECTORS = {
    "avx512": ["-DLANES=16", "-mavx512f"],
    "avx2": ["-DLANES=8", "-mavx2", "-mfma"],
    "neon": ["-DLANES=4"],
    "scalar": ["-DLANES=1"],
}


def _convolution_gradients(gradient, x, weight, *options, **_) -> int:
    """These are shapes. torch's own formula overlooks groups."""
    for_input, for_weight, _ = options[-1]
    return 2 * math.prod(gradient) * math.prod(weight[1:]) * (for_input + for_weight)


def flops(name: str) -> int:
    """Of the products in the forward and backward passes."""
    model, batch = workload(name)
    formulas = {torch.ops.aten.convolution_backward: _convolution_gradients}
    counter = FlopCounterMode(display=False, custom_mapping=formulas)
    with counter, sdpa_kernel(SDPBackend.MATH):  # the fused kernel would go uncounted
        model(*batch)[0].backward()
    return counter.get_total_flops()


def torch_peak(name: str) -> int:
    """The most bytes of tensors during an eager step, with the weights and both moments."""
    model, batch = workload(name)
    threads, step = torch.get_num_threads(), torch_step(model, batch)
    torch.set_num_threads(1)  # the profiler follows only this thread
    step()
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        step()
    torch.set_num_threads(threads)
    events = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
    held = peak = 3 * sum(weight.nbytes for weight in model.parameters())
    for event in sorted(events, key=lambda event: event.start_ns()):
        held += event.nbytes()
        peak = max(peak, held)
    return peak


def multiply_add_limit(backend: str, cores: int) -> float:
    """In GFLOP/s, with all those cores at work together."""
    with tempfile.TemporaryDirectory() as folder:
        source, program = Path(__file__).with_name("multiply_add.c"), Path(folder, "multiply_add")
        flags = "-O3", "-ffp-contract=fast", *_VECTORS[backend]
        subprocess.run(["cc", *flags, source, "-o", program], check=True)
        runs = [subprocess.Popen(program, stdout=subprocess.PIPE) for _ in range(cores)]
        return sum(float(run.communicate()[0]) for run in runs)

"""Under `ulimit -v`, an optimizer without a budget fits where torch's does."""

import pytest

from support.optimizers import limit_address_space, run_python


@pytest.mark.parametrize("module", ["torch.optim", "firmstep.torch"])
@pytest.mark.parametrize("added_mib", [38, 50])  # within the room that was asked for, and beyond
def test_training_and_unfreezing_fit(module, added_mib):
    output = run_python(f"""
    import torch, firmstep.torch
    torch.set_num_threads(1)
    head, body = (torch.nn.Parameter(torch.ones(mib << 18)) for mib in (20, {added_mib}))
    {module}.AdamW([torch.nn.Parameter(torch.ones(1))]).step()  # which imports more of torch
    {limit_address_space(300 << 20)}
    options = {{"fused": True}} if "{module}" == "torch.optim" else {{}}
    opt = {module}.AdamW([head], lr=0.25, weight_decay=0, **options)
    head.grad = torch.ones_like(head)
    activations = np.empty(170 << 20, np.uint8)
    del activations
    opt.step()
    opt.add_param_group({{"params": [body]}})
    body.grad = torch.ones_like(body)
    opt.step()
    print(round(head[-1].item(), 4), round(body[-1].item(), 4))
    """)
    assert output.split() == ["0.5", "0.75"]

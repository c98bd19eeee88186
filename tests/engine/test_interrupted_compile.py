"""Ctrl-C during `compile` leaves the model, torch and the next `compile` as they were."""

import torch
from torch import nn

import firmstep
from engine.compare import assert_unchanged_by
from firmstep._compiler.from_torch.sandbox import Sandbox
from support.interrupts import count_points, interrupt


def test_ctrl_c_anywhere_in_compile_changes_nothing(monkeypatch):
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 1))
    batch = torch.randn(4, 3), torch.randn(4, 1)

    def compiled():
        return firmstep.compile(model, batch, loss="mse", freeze=["0.*"]).image.data.tobytes()

    def check(action):
        with assert_unchanged_by(model):
            assert action()
        assert torch.backends.mha.get_fastpath_enabled()

    expected, points = compiled(), count_points(compiled)
    for at in range(0, points * 9 // 10, points // 8):
        check(lambda at=at: interrupt(compiled, at))

    def ctrl_c(sandbox):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:  # while the model is half set up for a pass
        patch.setattr(Sandbox, "_reset", ctrl_c)
        check(lambda: interrupt(compiled, -1))
    assert compiled() == expected

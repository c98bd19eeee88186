"""Checkpoints and reports that version 0.1.0 pickled still open.

To store another version's, run this file with that version and the name of a new file.
"""

import pickle
import sys
from pathlib import Path

import numpy as np

import firmstep


def trained():
    weights = {"w": np.linspace(-1, 1, 40, dtype=np.float32)}
    schedule = firmstep.CosineSchedule(warmup_steps=2, total_steps=9)
    optimizer = firmstep.AdamW(weights, schedule=schedule, frozen={"mean": np.arange(3)})
    reports = [optimizer.step({"w": weights["w"] * step - 1}) for step in range(4)]
    return optimizer, reports


def test_a_pickled_checkpoint_and_its_reports_open_whole(tmp_path):
    stored = Path(__file__).with_name("checkpoints") / "0.1.0.pickle"
    checkpoint, reports, memory = pickle.loads(stored.read_bytes())
    optimizer, expected_reports = trained()
    firmstep.save_checkpoint(checkpoint, tmp_path / "stored.fstep")
    firmstep.save_checkpoint(optimizer.checkpoint(), tmp_path / "new.fstep")
    assert (tmp_path / "stored.fstep").read_bytes() == (tmp_path / "new.fstep").read_bytes()
    assert (reports, memory) == (expected_reports, firmstep.Memory(used=100, budget=200))


if __name__ == "__main__":
    optimizer, reports = trained()
    stored = optimizer.checkpoint(), reports, firmstep.Memory(used=100, budget=200)
    Path(sys.argv[1]).write_bytes(pickle.dumps(stored))

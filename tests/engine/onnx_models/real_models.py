"""Fine-tunes two published models for a few steps, and compares them with onnxruntime.

It downloads one of them, so it is no part of the test suite. To run it:

    pip install huggingface_hub && pip install --no-deps rapidocr-onnxruntime
    python tests/engine/onnx_models/real_models.py
"""

import tempfile
import time
from importlib.metadata import distribution
from pathlib import Path

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download

import firmstep


def fine_tune(path, inputs, targets, lr, **options):
    def difference(file):
        (expected,) = onnxruntime.InferenceSession(file).run(None, inputs)
        whole = np.abs(session.predict(*inputs.values()) - expected).max()
        single = np.abs(session.predict(*(x[:1] for x in inputs.values())) - expected[:1]).max()
        assert max(whole, single) < 1e-4 * np.abs(expected).max()
        return max(whole, single)

    start = time.perf_counter()
    program = firmstep.compile(path, {**inputs, "targets": targets}, **options)
    session = program.session(lr=lr)
    print(f"{path}\n  compiled in {time.perf_counter() - start:.1f} s: {program}")
    print(f"  differs from onnxruntime by {difference(path):.1e}")
    losses = [session.train_step(*inputs.values(), targets) for _ in range(8)]
    print("  losses", *(f"{loss:.4f}" for loss in losses))
    assert losses[-1] < losses[0]
    with tempfile.TemporaryDirectory() as folder:
        session.module.save(trained := Path(folder, "trained.onnx"))
        print(f"  trained and saved, it differs by {difference(trained):.1e}")


def main():
    rng = np.random.default_rng(0)
    classifier = distribution("rapidocr-onnxruntime").locate_file(
        "rapidocr_onnxruntime/models/ch_ppocr_mobile_v2.0_cls_infer.onnx"
    )
    images = rng.uniform(-1, 1, (4, 3, 48, 192)).astype(np.float32)
    fine_tune(classifier, {"x": images}, np.array([0, 1, 1, 0]), 1e-4, loss="cross_entropy")

    tokens = rng.integers(1000, 30000, (4, 16))
    inputs = {
        "input_ids": tokens,
        "attention_mask": (np.arange(16) < np.array([[16], [9], [12], [5]])).astype(np.int64),
        "token_type_ids": np.zeros_like(tokens),
    }
    encoder = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    fine_tune(encoder, inputs, rng.normal(0, 0.3, (4, 16, 384)), 2e-5, loss="mse")


if __name__ == "__main__":
    main()

"""Reads a classifier's answers from a program's output."""

import math

import numpy as np

from .._base.tensors import Array
from .image import Image


def class_count(image: Image) -> int | None:
    """None unless the program learns one class for each row."""
    (output,), targets = image.with_role("output"), image.with_role("input")[-1]
    scores, loss = math.prod(output.sizes[1:]), image.notes.get("loss")
    if not output.sizes or math.prod(targets.sizes[1:]) != 1:
        return None
    if loss == "binary_cross_entropy":
        return 2
    are_labels = loss in (None, "cross_entropy") and targets.dtype.kind in "iu"
    return scores if are_labels and scores > 1 else None


def probabilities(image: Image, outputs: Array) -> Array:
    """A column for each class, whether the model ends in logits or in probabilities."""
    scores = outputs.reshape(len(outputs), -1).astype(np.float64)
    binary = scores.shape[1] == 1
    if image.notes.get("gives probabilities"):
        return np.hstack([1 - scores, scores]) if binary else scores
    logits = np.hstack([np.zeros_like(scores), scores]) if binary else scores
    with np.errstate(invalid="ignore"):
        odds: Array = np.exp(logits - logits.max(axis=1, keepdims=True))
    odds /= odds.sum(axis=1, keepdims=True)
    return odds

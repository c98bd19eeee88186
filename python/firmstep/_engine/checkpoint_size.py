"""The size of a program's checkpoints, without the memory that a session would take."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from .._formats.checkpoint.model import Checkpoint, GroupRecord
from .._formats.checkpoint.records import Records
from .._settings import ALGORITHMS, CODECS, make_hyper
from ..lowlevel import ffi, lib
from .image import Image

_DECIDE_MOMENTS = ("amsgrad", "momentum")


def checkpoint_bytes(image: Image, settings: Mapping[str, Any]) -> int:
    """Nothing reads the zeros that stand for the tensors here, so they take no memory."""
    algorithm, dtype = ALGORITHMS[settings["optimizer"]], settings.get("state_dtype", "float32")
    keys = [key for key in _DECIDE_MOMENTS if key in settings and key in algorithm.settings]
    sizing = {key: settings[key] for key in keys}
    count = lib.fstep_moment_count(algorithm.cdata, make_hyper(algorithm, sizing))
    weights = {t.name: np.zeros(t.sizes, t.dtype) for t in image.with_role("weight")}
    state = {}
    for name, weight in weights.items():
        encoded = np.zeros(lib.fstep_encoded_bytes(CODECS[dtype], weight.size), np.uint8)
        moment = weight if dtype == "float32" else encoded
        state[name] = dict.fromkeys(algorithm.moments[:count], moment)
    outline = Checkpoint(
        params=weights,
        frozen={t.name: np.zeros(t.sizes, t.dtype) for t in image.with_role("buffer", "counter")},
        groups=[
            GroupRecord(name="", step_count=1, initial_lr=0, lr=0, settings=sizing, state=state)
        ],
        algorithm=settings["optimizer"],
        state_dtype=dtype,
    )
    size = ffi.new("size_t *")
    Records(outline).save(ffi.NULL, size)
    return int(size[0])

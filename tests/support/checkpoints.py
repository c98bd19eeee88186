"""Optimizers to save, and an independent reading of docs/checkpoint-format.md to edit files by."""

import json
import struct
import zlib
from pathlib import Path

import numpy as np

import firmstep
from support.optimizers import KINDS, bits, normal

SHAPES = {"w": (5, 7), "b": (37,), "scalar": (), "empty": (3, 0)}


def tensors(seed, shapes=SHAPES):
    rng = np.random.default_rng(seed)
    return {name: normal(rng, shape) for name, shape in shapes.items()}


def train(opt, steps):
    """The gradients depend on the step alone, not on the order of the parameters."""
    for _ in range(steps):
        shapes = {name: opt.params[name].shape for name in sorted(opt.params)}
        opt.step(tensors(100 + opt.step_count, shapes))
    return opt


def step_in(path):
    return firmstep.load_checkpoint(path).groups[0].step_count


def trained(kind="adamw", steps=3, seed=0, shapes=SHAPES, **keywords):
    return train(KINDS[kind](tensors(seed, shapes), **keywords), steps)


def outcome(opt):
    return bits(opt), [group.settings for group in opt.groups], opt.max_grad_norm


def write_safetensors(path, header, data=b""):
    """`header` is a dict, or the text itself."""
    text = (header if isinstance(header, str) else json.dumps(header)).encode()
    Path(path).write_bytes(struct.pack("<Q", len(text)) + text + data)


def sections(data):
    """Where the manifest and the data start."""
    manifest = 8 + struct.unpack_from("<Q", data)[0]
    return manifest, manifest + struct.unpack_from("<Q", data, manifest + 16)[0]


def patch(path, offset, layout, *values):
    """Overwrites bytes, counted from the manifest's start, and makes the checksums right."""
    data = bytearray(path.read_bytes())
    manifest, values_start = sections(data)
    struct.pack_into(layout, data, manifest + offset, *values)
    data[-8:] = struct.pack(
        "<II", zlib.crc32(data[:values_start]), zlib.crc32(data[values_start:-8])
    )
    path.write_bytes(data)

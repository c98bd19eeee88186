"""The C API as firmware calls it, and a model with every kind of state."""

import functools

import numpy as np
import torch
from torch import nn

import firmstep
from firmstep.lowlevel import ffi, lib

ROWS = 4


def model():
    torch.manual_seed(0)
    return nn.Sequential(
        *(nn.Conv1d(3, 6, 3), nn.BatchNorm1d(6), nn.ReLU(), nn.MaxPool1d(2)),
        *(nn.Conv1d(6, 5, 3), nn.BatchNorm1d(5), nn.GELU()),
        *(nn.Flatten(), nn.Dropout(0.3), nn.Linear(25, 4)),
    )


def batches(count, rows=ROWS):
    rng = np.random.default_rng(1)
    return [
        (rng.standard_normal((rows, 3, 16), np.float32), rng.integers(4, size=rows))
        for _ in range(count)
    ]


@functools.cache
def program():
    return firmstep.compile(model(), batches(1)[0], loss="cross_entropy", freeze=["0.*"], threads=1)


class Flash:
    """After `operations_left` writes and erases, the power is gone. So too for `reads_left`."""

    SIZE, BLOCK, PAGE = 16384, 1024, 256

    def __init__(self, erases=True):
        self.cells = bytearray(b"\xff" * self.SIZE)
        self.operations_left = self.reads_left = float("inf")
        self._parts = {
            "read": ffi.callback("bool(void *, size_t, void *, size_t)", self._read),
            "write": ffi.callback("bool(void *, size_t, const void *, size_t)", self._write),
            "erase": ffi.callback("bool(void *, size_t)", self._erase) if erases else ffi.NULL,
            "buffer": ffi.new("char[]", self.PAGE),
        }
        sizes = {"size": self.SIZE, "write_size": self.PAGE, "erase_size": self.BLOCK}
        self.cdata = ffi.new("fstep_medium *", {**self._parts, **sizes, "buffer_size": self.PAGE})

    def _read(self, _, offset, data, size):
        self.reads_left -= 1
        ffi.memmove(data, self.cells[offset : offset + size], size)
        return self.reads_left >= 0

    def _write(self, _, offset, data, size):
        return self._change(offset, ffi.buffer(data, size)[:])

    def _erase(self, _, offset):
        return self._change(offset, b"\xff" * self.BLOCK)

    def _change(self, offset, data):
        self.operations_left -= 1
        if self.operations_left >= 0:
            self.cells[offset : offset + len(data)] = data
        return self.operations_left >= 0


class Engine:
    """Each method gives the reason of its call, which is 0 for a plain success."""

    def __init__(self):
        self.header = program().image.header
        self.error, self.loss = ffi.new("fstep_error *"), ffi.new("float *")
        self._engine, self._optimizer = ffi.new("fstep_engine **"), ffi.new("fstep_optimizer **")

    def call(self, function, *arguments):
        self.error.reason = 0
        assert function(*arguments, self.error) == self.error.reason >> 8
        return self.error.reason

    def _memory(self, size):
        self.arena = np.full(size + 1, 0xFF, np.uint8)[1:]  # NaN, at an odd address
        return ffi.from_buffer(self.arena), size

    def create_trainer(self, size=1 << 17, lr=0.01, max_grad_norm=0):
        config = ffi.new("fstep_config *", (lib.fstep_adamw(), ffi.NULL, max_grad_norm))
        hyper = ffi.new("fstep_hyper *", lib.fstep_default_hyper(config.algorithm))
        hyper.lr = lr
        arguments = self.header, config, hyper, *self._memory(size), self._engine, self._optimizer
        return self.call(lib.fstep_create_trainer, *arguments)

    def create_predictor(self, size):
        arguments = self.header, lib.FSTEP_FASTEST, *self._memory(size), self._engine
        return self.call(lib.fstep_create_predictor, *arguments)

    @property
    def both(self):
        return self._engine[0], self._optimizer[0]

    @property
    def pending(self):
        return lib.fstep_get_engine_sum(self._engine[0]).batches

    def state(self):
        """The bytes of the weights, buffers and counters."""
        tensors = program().image.with_role("weight", "buffer", "counter")
        found = ((lib.fstep_get_engine_values(self._engine[0], t.cdata), t) for t in tensors)
        return [ffi.buffer(at, int(np.prod(t.sizes)) * t.dtype.itemsize)[:] for at, t in found]

    def train(self, batch):
        return self.call(lib.fstep_train, *self.both, *self._given(batch), self.loss, ffi.NULL)

    def accumulate(self, batch):
        return self.call(lib.fstep_accumulate, *self.both, *self._given(batch), self.loss)

    def flush(self):
        return self.call(lib.fstep_flush, *self.both, ffi.NULL)

    def evaluate(self, batch):
        return self.call(lib.fstep_evaluate, self._engine[0], *self._given(batch), self.loss)

    def predict(self, x):
        self.output = np.empty((len(x), 4), np.float32)
        inputs, output = [ffi.from_buffer(x), ffi.NULL], ffi.from_buffer("float[]", self.output)
        return self.call(lib.fstep_predict, self._engine[0], inputs, len(x), output)

    def save(self, flash, properties=()):
        return self.call(
            lib.fstep_save_engine, *self.both, properties, len(properties), flash.cdata
        )

    def load(self, flash, properties=()):
        return self.call(
            lib.fstep_load_engine, *self.both, properties, len(properties), flash.cdata
        )

    @staticmethod
    def _given(batch):
        return list(map(ffi.from_buffer, batch)), len(batch[0])


def trainer(**settings):
    engine = Engine()
    assert engine.create_trainer(**settings) == 0
    return engine


def predictor():
    engine = Engine()
    assert engine.create_predictor(lib.fstep_predictor_bytes(engine.header)) == 0
    return engine

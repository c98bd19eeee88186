"""Turns the core's records into a `Checkpoint`."""

import warnings
from collections.abc import Callable, Container, Iterator
from typing import Any

import numpy as np

from ..._base.arguments import key_of
from ..._base.errors import InvalidArgument, InvalidExternalData
from ..._base.files import FilePath, reading
from ..._base.tensors import DTYPES, Array, placeholder
from ..._settings import ALGORITHMS, CODECS, read_setting
from ...lowlevel import ffi, lib
from ..kinds import OPENING_BYTES, WEIGHT_FILES, kind_of
from .extras import property_value
from .media import Medium, allocate, call, refusal
from .model import ALGORITHM_IDS, STATE_DTYPES, Checkpoint, GroupRecord

_NUMPY_DTYPES = {code: dtype for dtype, code in DTYPES.items()}

ArrayAt = Callable[[int, Any, tuple[int, ...]], Array]
"""Gives the tensor at an offset, of a dtype and shape."""


def load_checkpoint(path: FilePath) -> Checkpoint:
    """Verifies and reads a checkpoint file, with no optimizer."""
    with reading(path) as file:
        medium = Medium.of_file(file)
        found = Reader(medium).cdata  # refuses what is no checkpoint before it is read whole
        memory = medium.read(found.start, np.uint8, (found.size,))
    copy = Medium.of_array(memory, medium.name)
    call(lib.fstep_verify_checkpoint, copy.cdata, name=copy.name)
    return from_array(memory, medium.name)


def load_without_moments(path: FilePath) -> Checkpoint:
    """Compares the checksums in one pass, and keeps only placeholders for the moments."""
    with reading(path) as file:
        return Reader(Medium.of_file(file)).checkpoint(placeholder, read_weights=True)


def outline_checkpoint(path: FilePath, *, verify: bool = False) -> Checkpoint:
    """A checkpoint whose tensors have their shapes and dtypes, but not their values."""
    with reading(path) as file:
        medium = Medium.of_file(file)
        if verify:
            call(lib.fstep_verify_checkpoint, medium.cdata, name=medium.name)
        return Reader(medium).checkpoint(placeholder)


def from_array(memory: Array, name: str) -> Checkpoint:
    """The tensors are views of `memory`, whose data is not verified here."""

    def view(offset: int, dtype: Any, shape: tuple[int, ...]) -> Array:
        values = np.ndarray(shape, dtype, memory, offset)
        return values if values.flags.aligned else values.copy()

    return Reader(Medium.of_array(memory, name)).checkpoint(view)


class Reader:
    """One walk over a verified manifest."""

    def __init__(self, medium: Medium) -> None:
        self.medium = medium
        self.name = medium.name
        self.cdata = ffi.new("fstep_reader *")
        try:
            note = call(lib.fstep_open_checkpoint, self.cdata, medium.cdata, name=self.name)
        except InvalidExternalData:
            opening = medium.read(0, np.uint8, (min(OPENING_BYTES, medium.cdata.size),))
            if (kind := kind_of(opening.tobytes())) and kind not in WEIGHT_FILES:
                raise InvalidExternalData(f"{self.name} is {kind}") from None
            raise
        if note == lib.FSTEP_MAY_BE_STALE:
            doubt = "is a flash store whose other half is unusable, and may have been the newer"
            warnings.warn(f"{self.name} {doubt}", stacklevel=2)
        if not self.cdata.in_store and (extra := medium.cdata.size - self.cdata.size):
            raise medium.damaged(f"it has {extra:,} bytes after its end")
        self._record = self.cdata.record
        self.algorithm = key_of(ALGORITHM_IDS, self.cdata.summary.algorithm)
        self.state_dtype = key_of(STATE_DTYPES, self.cdata.summary.state_dtype)

    def loader(self) -> tuple[Any, ...]:
        """The core's function that loads this, and the arguments that say from where."""
        own_bytes = ffi.new("fstep_medium *", self.medium.cdata[0])
        own_bytes.origin, own_bytes.size = self.cdata.start, self.cdata.size
        return lib.fstep_load, own_bytes

    def tensors(self, kinds: Container[int]) -> Iterator[tuple[int, str, Array]]:
        """The kind, the name and a placeholder of each record of these kinds."""
        for kind in self._kinds():
            if kind in kinds:
                yield kind, self._record_name(), self._values(placeholder)

    def values_of(self, listed: Array) -> Array:
        """Reads the tensor that `tensors` gave last."""
        return self.medium.read(self.cdata.offsets[0], listed.dtype, listed.shape)

    def outline(self) -> Checkpoint:
        return Reader(self.medium).checkpoint(placeholder)  # afresh, since this one has moved on

    def _kinds(self) -> Iterator[int]:
        """Moves from record to record."""
        error = ffi.new("fstep_error *")
        while not lib.fstep_next_record(self.cdata, error):
            if self._record.kind == lib.FSTEP_END:
                return
            yield self._record.kind
        raise refusal(error, self.name)

    def _record_name(self) -> str:
        try:
            return str(ffi.string(self._record.tensor.name).decode())
        except UnicodeDecodeError:
            raise self.medium.damaged("a name is not UTF-8") from None

    def _values(self, array_at: ArrayAt) -> Array:
        tensor = self._record.tensor
        dtype, shape = _NUMPY_DTYPES[tensor.dtype], tuple(tensor.sizes[0 : tensor.rank])
        try:
            return array_at(self.cdata.offsets[0], dtype, shape)
        except ValueError:  # an empty tensor, with other axes that NumPy finds too long
            raise self.medium.damaged(f"{self._record_name()!r} has an absurd shape") from None

    def _read_record(self, offset: int, dtype: Any, shape: tuple[int, ...]) -> Array:
        """Reads the record's values, and checksums them and its moments. Overwrites its name."""
        values = allocate(dtype, shape, self.name)
        self._record.tensor.data = ffi.from_buffer(values)
        call(lib.fstep_read_record, self.cdata, name=self.name)
        return values

    def checkpoint(self, array_at: ArrayAt, *, read_weights: bool = False) -> Checkpoint:
        """`read_weights` verifies the data, and leaves only the moments to `array_at`."""
        weights_at = self._read_record if read_weights else array_at
        property_at = self._read_record if read_weights else self.medium.read
        norm = self.cdata.summary.max_grad_norm
        found = Checkpoint(
            algorithm=self.algorithm,
            state_dtype=self.state_dtype,
            max_grad_norm=norm if norm > 0 else None,
        )
        for kind in self._kinds():
            name = self._record_name()
            if kind == lib.FSTEP_GROUP:
                found.groups.append(self._group(name or f"group{len(found.groups)}"))
            elif kind == lib.FSTEP_PROPERTY and name not in found.properties:
                found.properties[name] = property_value(self._values(property_at))
            elif kind == lib.FSTEP_PROPERTY or name in found.params or name in found.frozen:
                raise self.medium.damaged(f"it holds {name!r} twice")
            elif kind == lib.FSTEP_FROZEN:
                found.frozen[name] = self._values(weights_at)
            else:
                found.params[name] = values = self._values(weights_at)
                if found.groups:
                    found.groups[-1].state[name] = self._state(name, values, array_at)
        if read_weights:  # at the end, this compares the checksums
            call(lib.fstep_read_record, self.cdata, name=self.name)
        return found

    def _group(self, name: str) -> GroupRecord:
        record, hyper = self._record, ffi.addressof(self._record, "hyper")
        lr = record.lr if record.has_lr else None
        group = GroupRecord(name=name, step_count=record.step, initial_lr=hyper.lr, lr=lr)
        if record.has_settings and self.algorithm:
            algorithm = ALGORITHMS[self.algorithm]
            try:
                call(lib.fstep_check_hyper, algorithm.cdata, hyper)
            except InvalidArgument as cause:
                raise self.medium.damaged(str(cause)) from None
            group.settings = {k: read_setting(hyper, k) for k in algorithm.settings if k != "lr"}
        return group

    def _state(self, name: str, values: Array, array_at: ArrayAt) -> dict[str, Any]:
        record = self._record
        state: dict[str, Any] = {"step": record.step}
        algorithm = self.algorithm or ("sgd" if record.moment_count == 1 else "adamw")
        keys = ALGORITHMS[algorithm].moments[: record.moment_count]
        if len(keys) < record.moment_count:
            raise self.medium.damaged(f"{name!r} has too many moments")
        if self.algorithm == "sgd" and not record.warm:  # as in torch, no momentum yet
            return state
        dtype, shape = values.dtype, values.shape
        if self.state_dtype != "float32":
            dtype = np.dtype(np.uint8)
            shape = (lib.fstep_encoded_bytes(CODECS[self.state_dtype], values.size),)
        for index, key in enumerate(keys, 1):
            state[key] = array_at(self.cdata.offsets[index], dtype, shape)
        return state
